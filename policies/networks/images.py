"""Images as feature vectors, through convolutions."""

import math
from itertools import pairwise

import torch.nn.functional as F
from gymnasium import Space, spaces
from torch import Tensor, nn

from engine.errors import ConfigError
from policies.networks.encoding import holds_pixels

_SMALLEST_SIDE = 8  # a narrower array of bytes is more likely a stack of vectors


def is_image(space: Space) -> bool:
    shape = space.shape or ()
    return holds_pixels(space) and len(shape) in (2, 3) and min(_channels_first(shape)[1:]) >= _SMALLEST_SIDE


def _channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The channels are on the shorter of the first and last axes. An image with two axes has one channel."""
    if len(shape) == 2:
        return (1, *shape)
    return (shape[2], *shape[:2]) if shape[2] < shape[0] else shape


class A3CEncoder(nn.Module):
    """[B, ...] images to [B, size], through four 3 by 3 convolutions of 32 channels that each halve the sides."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        if not (isinstance(space, spaces.Box) and len(space.shape) in (2, 3)):
            raise ConfigError(
                f"policy.model.encoder: a3c needs images, a Box with two or three axes, but the observations are "
                f"{space}. Use auto or flat."
            )
        channels, *sides = shape = _channels_first(space.shape)
        self.pixels = holds_pixels(space)
        self.channels_last = len(space.shape) == 3 and shape != space.shape
        layers = [nn.Conv2d(*widths, 3, stride=2, padding=1) for widths in pairwise([channels, 32, 32, 32, 32])]
        for layer in layers:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))
        self.layers = nn.ModuleList(layers)
        self.size = 32 * math.prod(math.ceil(side / 2 ** len(layers)) for side in sides)

    def forward(self, obs: Tensor) -> Tensor:
        features = obs.float() / 255 if self.pixels else obs.float()
        if features.ndim == 3:
            features = features.unsqueeze(1)
        elif self.channels_last:
            features = features.permute(0, 3, 1, 2)
        for layer in self.layers:
            features = F.elu(layer(features))
        return features.flatten(1)
