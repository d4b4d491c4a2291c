"""Images, and stacks of them, as feature vectors through convolutions."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from gymnasium import Space, spaces
from torch import Tensor, nn

from engine.config.types import Count
from engine.errors import ConfigError
from policies.networks.flattening import Encoder, holds_pixels
from policies.networks.layers import make_orthogonal

_SMALLEST_SIDE = 8  # a narrower array of bytes is more likely a stack of vectors


def shorter_side(space: Space) -> int:
    """In pixels, if the space is read as an image; 0 if it cannot be."""
    if not (isinstance(space, spaces.Box) and len(space.shape) in (2, 3, 4)):
        return 0
    return min(Planes(space).shape[1:])


def is_image(space: Space) -> bool:
    return holds_pixels(space) and shorter_side(space) >= _SMALLEST_SIDE


def looks_like_image(space: Space) -> bool:
    """Whatever its values are. With two axes it is more likely a stack of vectors."""
    if not (isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) in (3, 4)):
        return False
    return shorter_side(spaces.Box(0, 1, space.shape)) >= _SMALLEST_SIDE


def image_axes(space: Space) -> tuple[int, int] | None:
    """Those of the height and the width, counted from the end, if the space is an image or looks like one."""
    if not (is_image(space) or looks_like_image(space)):
        return None
    return (-3, -2) if _has_channels_last(space.shape or ()) else (-2, -1)


def _has_channels_last(shape: Sequence[int]) -> bool:
    return len(shape) > 2 and shape[-1] < shape[-3]


class Planes:
    """[B, ...] images to [B, planes, height, width] floats, with pixels in [0, 1].

    Of an image's three axes, the shorter of the first and last has the channels. A fourth, in front, has the frames.
    """

    def __init__(self, space: spaces.Box) -> None:
        shape = space.shape
        self._pixels = holds_pixels(space)
        self._channels_last = _has_channels_last(shape)
        sides = shape[-3:-1] if self._channels_last else shape[-2:]
        self.shape = (math.prod(shape) // math.prod(sides), *sides)

    def __call__(self, obs: Tensor) -> Tensor:
        planes = (obs.movedim(-1, -3) if self._channels_last else obs).reshape(obs.shape[0], *self.shape)
        # Convolutions are faster with channels last.
        planes = planes.to(torch.float32, memory_format=torch.channels_last, copy=True)
        return planes.div_(255) if self._pixels else planes


class ChannelNorm(nn.LayerNorm):
    """Layer normalisation over the channels of each pixel, or over a dense layer's features."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.movedim(1, -1)).movedim(-1, 1)


class ImageEncoder(Encoder):
    """A built-in encoder with convolutions. Each of its activations follows one of `norms`, which start as none."""

    SMALLEST_SIDE = 1

    def __init__(self, observation_space: spaces.Box, widths: Sequence[int]) -> None:
        """`widths` are the channels or the features at each activation."""
        super().__init__()
        self.planes, self._widths = Planes(observation_space), widths
        self.norms = nn.ModuleList(nn.Identity() for _ in widths)

    def add_layer_norms(self) -> None:
        self.norms = nn.ModuleList(map(ChannelNorm, self._widths))


class A3CEncoder(ImageEncoder):
    """Images to [B, size], through four 3 by 3 convolutions that each halve the sides (Mnih 2016)."""

    def __init__(self, observation_space: spaces.Box, channels: Count = 32) -> None:
        super().__init__(observation_space, [channels] * 4)
        planes, *sides = self.planes.shape
        layers = [nn.Conv2d(*widths, 3, stride=2, padding=1) for widths in pairwise([planes, *[channels] * 4])]
        for layer in layers:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))
        self.layers = nn.ModuleList(layers)
        self.size = channels * math.prod(math.ceil(side / 2 ** len(layers)) for side in sides)

    def forward(self, obs: Tensor) -> Tensor:
        features = self.planes(obs)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            features = F.elu(norm(layer(features)))
        return features.flatten(1)


class _ConvolutionsAndDense(ImageEncoder):
    """Convolutions with no padding, each given as (channels, kernel, stride), and a dense layer, all with ReLU."""

    def __init__(self, observation_space: spaces.Box, shapes: Sequence[tuple[int, int, int]], features: int) -> None:
        super().__init__(observation_space, [*(width for width, _, _ in shapes), features])
        self.size, (channels, *sides) = features, self.planes.shape
        self.layers = nn.ModuleList()
        for width, kernel, stride in shapes:
            self.layers.append(nn.Conv2d(channels, width, kernel, stride))
            channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
        self.dense = nn.Linear(channels * math.prod(sides), features)

    def forward(self, obs: Tensor) -> Tensor:
        features, norms = self.planes(obs), iter(self.norms)
        for layer in self.layers:
            features = next(norms)(layer(features)).relu()
        return next(norms)(self.dense(features.flatten(1))).relu()


class NatureEncoder(_ConvolutionsAndDense):
    """Images to [B, features], through three convolutions and a dense layer, all with ReLU (Mnih 2015)."""

    SMALLEST_SIDE = 36  # the convolutions leave one pixel of that

    def __init__(self, observation_space: spaces.Box, features: Count = 512) -> None:
        super().__init__(observation_space, [(32, 8, 4), (64, 4, 2), (64, 3, 1)], features)
        make_orthogonal([*self.layers, self.dense])


class MinAtarEncoder(_ConvolutionsAndDense):
    """Small grids to [B, features], through one 3 by 3 convolution and a dense layer, with ReLU (Young 2019)."""

    SMALLEST_SIDE = 3

    def __init__(self, observation_space: spaces.Box, channels: Count = 16, features: Count = 128) -> None:
        super().__init__(observation_space, [(channels, 3, 1)], features)


class IMPALAEncoder(ImageEncoder):
    """Images to [B, features], through IMPALA's residual network (Espeholt 2018).

    Each of `channels` is a section: a convolution, a max-pool that halves the sides, and two residual blocks.
    """

    def __init__(
        self, observation_space: spaces.Box, channels: tuple[Count, ...] = (16, 32, 32), features: Count = 256
    ) -> None:
        if not channels:
            raise ConfigError("The encoder impala needs a section. Give its channels one number or more.")
        super().__init__(observation_space, [*(width for width in channels for _ in range(4)), channels[-1], features])
        self.size, (planes, *sides) = features, self.planes.shape
        widths = [planes, *(width for width in channels for _ in range(5))]
        self.layers = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in pairwise(widths))
        pixels = math.prod(math.ceil(side / 2 ** len(channels)) for side in sides)
        self.dense, self._sections = nn.Linear(channels[-1] * pixels, features), len(channels)

    def forward(self, obs: Tensor) -> Tensor:
        features, layers, norms = self.planes(obs), iter(self.layers), iter(self.norms)

        def activated(inputs: Tensor) -> Tensor:
            return next(norms)(inputs).relu()

        for _ in range(self._sections):
            features = F.max_pool2d(next(layers)(features), 3, stride=2, padding=1)
            for _ in range(2):
                inner = next(layers)(activated(features))
                features = features + next(layers)(activated(inner))
        return activated(self.dense(activated(features).flatten(1)))
