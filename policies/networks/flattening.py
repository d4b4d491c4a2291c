"""Observations of any supported space as flat float vectors."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from engine.data.columns import map_columns
from engine.envs.spaces import parts_of


def single_precision(columns: Any) -> Any:
    return map_columns(lambda column: column.float() if column.dtype is torch.float64 else column, columns)


def holds_pixels(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and bool((space.high == 255).all())


class Encoder(nn.Module):
    """A batch of observations to [B, size]."""

    size: int


class FlatEncoder(Encoder):
    """[B, ...] observations to [B, size]: categories one-hot, pixels in [0, 1], Dict parts in order of their keys."""

    values: Tensor
    components: Tensor

    def __init__(self, observation_space: Space) -> None:
        super().__init__()
        space = observation_space
        parts = parts_of(space) or {}
        self.names = list(parts)
        encoders = [FlatEncoder(part) for part in parts.values()]
        self.parts = nn.ModuleList(encoders)
        self.size = sum(each.size for each in encoders) if parts else math.prod(space.shape or ())
        self.pixels = holds_pixels(space)
        self.categorical = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            starts = np.ravel(space.start).tolist()
            values = [start + np.arange(count) for start, count in zip(starts, counts.tolist(), strict=True)]
            self.size = sum(map(len, values))
            # Output i is on when the observation's component `components[i]` equals `values[i]`.
            self.register_buffer("values", torch.from_numpy(np.concatenate(values)), persistent=False)
            components = np.repeat(np.arange(len(counts)), counts.tolist())
            self.register_buffer("components", torch.from_numpy(components), persistent=False)

    def forward(self, obs: Any) -> Tensor:
        if self.names:
            return torch.cat([part(obs[name]) for name, part in zip(self.names, self.parts, strict=True)], dim=1)
        flat = obs if obs.ndim == 2 else obs.reshape(obs.shape[0], math.prod(obs.shape[1:]))
        if self.categorical:
            flat = flat.long()
            flat = (flat if flat.shape[1] == 1 else flat.index_select(1, self.components)) == self.values
        return flat.float() / 255 if self.pixels else flat.float()
