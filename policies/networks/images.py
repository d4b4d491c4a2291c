"""Images, and stacks of them, as feature vectors through convolutions."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from gymnasium import Space, spaces
from torch import Tensor, nn

from engine.config.types import Count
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


class Planes:
    """[B, ...] images to [B, planes, height, width] floats, with pixels in [0, 1].

    Of an image's three axes, the shorter of the first and last has the channels. A fourth, in front, has the frames.
    """

    def __init__(self, space: spaces.Box) -> None:
        shape = space.shape
        self._pixels = holds_pixels(space)
        self._channels_last = len(shape) > 2 and shape[-1] < shape[-3]
        sides = shape[-3:-1] if self._channels_last else shape[-2:]
        self.shape = (math.prod(shape) // math.prod(sides), *sides)

    def __call__(self, obs: Tensor) -> Tensor:
        planes = (obs.movedim(-1, -3) if self._channels_last else obs).reshape(obs.shape[0], *self.shape)
        # Convolutions are faster with channels last.
        planes = planes.to(torch.float32, memory_format=torch.channels_last, copy=True)
        return planes.div_(255) if self._pixels else planes


class A3CEncoder(Encoder):
    """Images to [B, size], through four 3 by 3 convolutions that each halve the sides (Mnih 2016)."""

    SMALLEST_SIDE = 1

    def __init__(self, observation_space: spaces.Box, channels: Count = 32) -> None:
        super().__init__()
        self.planes = Planes(observation_space)
        planes, *sides = self.planes.shape
        layers = [nn.Conv2d(*widths, 3, stride=2, padding=1) for widths in pairwise([planes, *[channels] * 4])]
        for layer in layers:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))
        self.layers = nn.ModuleList(layers)
        self.size = channels * math.prod(math.ceil(side / 2 ** len(layers)) for side in sides)

    def forward(self, obs: Tensor) -> Tensor:
        features = self.planes(obs)
        for layer in self.layers:
            features = F.elu(layer(features))
        return features.flatten(1)


class NatureEncoder(Encoder):
    """Images to [B, features], through three convolutions and a dense layer, all with ReLU (Mnih 2015)."""

    SMALLEST_SIDE = 36  # the convolutions leave one pixel of that

    def __init__(self, observation_space: spaces.Box, features: Count = 512) -> None:
        super().__init__()
        self.planes, self.size = Planes(observation_space), features
        channels, *sides = self.planes.shape
        self.layers = nn.ModuleList()
        for width, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
            self.layers.append(nn.Conv2d(channels, width, kernel, stride))
            channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
        self.dense = nn.Linear(channels * math.prod(sides), self.size)
        make_orthogonal([*self.layers, self.dense])

    def forward(self, obs: Tensor) -> Tensor:
        features = self.planes(obs)
        for layer in self.layers:
            features = layer(features).relu()
        return self.dense(features.flatten(1)).relu()
