"""Values of Gymnasium spaces as tensors on a device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from engine.data.columns import Columns
from engine.data.transfers import dtype_on, to_device
from engine.envs.spaces import assembled_actions, parts_of, split_actions
from engine.errors import ConfigError


def checked_tensor(value: object, shape: tuple[int, ...], device: torch.device, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise ConfigError(f"{what} should be a tensor of shape {list(shape)}, but it is a {type(value).__name__}.")
    if value.shape != shape:
        raise ConfigError(f"{what} should have the shape {list(shape)}, but it has {list(value.shape)}.")
    if value.device != device:
        raise ConfigError(f"{what} should be on {device}, but it is on {value.device}.")
    return value.detach()


def read_observations(
    space: spaces.Space, values: Any, count: int, device: torch.device, what: str, copy: bool = False
) -> Any:
    """`count` observations as columns, in the space's own dtypes."""
    if (parts := parts_of(space)) is None:
        tensor = checked_tensor(values, (count, *(space.shape or ())), device, what)
        dtype = dtype_on(device, _dtype_of(space))
        if tensor.dtype is not dtype and _may_lose_values(tensor.dtype, dtype, space):
            raise ConfigError(f"{what} is {tensor.dtype}, but its space is {space}. Give it as {dtype}.")
        return tensor.to(dtype, copy=copy)
    if isinstance(values, tuple | list) and isinstance(space, spaces.Tuple):
        values = {str(index): part for index, part in enumerate(values)}
    if missing := [name for name in parts if not isinstance(values, Mapping) or name not in values]:
        raise ConfigError(f"{what} has no part '{missing[0]}', but its space is {space}.")
    read = (read_observations(parts[name], values[name], count, device, f"{what}['{name}']", copy) for name in parts)
    return Columns(zip(parts, read, strict=True))


class EnvActions:
    """As `to_env_actions`, for tensors: a copy of a policy's actions, in the space's parts, dtypes and bounds."""

    def __init__(self, space: spaces.Space, device: torch.device) -> None:
        self._space = space
        self._parts = {id(part): EnvActions(part, device) for part in (parts_of(space) or {}).values()}
        if not self._parts:
            self._dtype = dtype_on(device, _dtype_of(space))
        if isinstance(space, spaces.Box):
            self._low, self._high = (to_device(np.array(bound), device) for bound in (space.low, space.high))

    def __call__(self, actions: Tensor) -> Any:
        if self._parts:
            parts = split_actions(self._space, actions, lambda part, own: self._parts[id(part)](own))
            return assembled_actions(self._space, parts)
        if not isinstance(self._space, spaces.Box):
            return actions.to(self._dtype, copy=True)
        whole = actions if self._dtype.is_floating_point else actions.round()
        return whole.clamp(self._low, self._high).to(self._dtype)


def where_rows(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """`chosen` in the rows where [n] `rows` is true, and `other` in the rest."""
    return torch.where(rows.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, other)


def _may_lose_values(given: torch.dtype, wanted: torch.dtype, space: spaces.Space) -> bool:
    """By the types alone, since looking at the values would wait for the device."""
    if not isinstance(space, spaces.Box) or wanted.is_floating_point:
        return False
    return given.is_floating_point or (wanted is torch.uint8 and given is not torch.bool)


def _dtype_of(space: spaces.Space) -> torch.dtype:
    return getattr(torch, np.dtype(space.dtype).name)
