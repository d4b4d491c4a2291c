"""Refusing an observation that is not one of its space's categories: networks would see it as none of them."""

from functools import reduce
from operator import getitem
from typing import Any

from gymnasium import spaces

from engine.envs.spaces import leaf_spaces
from engine.errors import ConfigError


class CategoryCheck:
    def __init__(self, space: spaces.Space) -> None:
        self._ranges = [
            (path, leaf, leaf.start, leaf.start + (leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec) - 1)
            for path, leaf in leaf_spaces(space)
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        ]

    def __call__(self, obs: Any) -> None:
        """`obs` is a batch."""
        for path, leaf, first, last in self._ranges:
            values = reduce(getitem, path, obs)
            if (outside := (values < first) | (values > last)).any():
                where = "".join(f"[{key!r}]" for key in path)
                raise ConfigError(f"observation{where} has the value {values[outside][0]}, outside its space, {leaf}.")
