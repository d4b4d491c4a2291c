"""Refusing an observation that is not one of its space's categories: networks would see it as none of them."""

from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from engine.data.transfers import to_device
from engine.envs.spaces import leaf_spaces
from engine.errors import ConfigError


class CategoryCheck:
    def __init__(self, space: spaces.Space) -> None:
        self._ranges = [
            (path, leaf, leaf.start, leaf.start + (leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec) - 1)
            for path, leaf in leaf_spaces(space)
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        ]
        self._bounds: dict[tuple[str, ...], list[Tensor]] = {}  # the same, on a device

    def on_device(self, obs: Any) -> list[Tensor]:
        """For each part of these tensors that has categories, whether all its values are among them."""
        fitting = []
        for path, _, *bounds in self._ranges:
            values = reduce(getitem, path, obs)
            if path not in self._bounds:
                self._bounds[path] = [to_device(np.array(bound), values.device) for bound in bounds]
            first, last = self._bounds[path]
            fitting.append(((values >= first) & (values <= last)).all())
        return fitting

    def __call__(self, obs: Any) -> None:
        """`obs` is a batch."""
        for path, leaf, first, last in self._ranges:
            values = reduce(getitem, path, obs)
            if (outside := (values < first) | (values > last)).any():
                where = "".join(f"[{key!r}]" for key in path)
                raise ConfigError(f"observation{where} has the value {values[outside][0]}, outside its space, {leaf}.")
