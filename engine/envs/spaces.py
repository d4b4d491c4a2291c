"""Gymnasium spaces: their values as columns, and the spaces themselves as saved state."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from engine.data.columns import Columns, leaves
from engine.errors import ConfigError

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_MISFITS = (ValueError, TypeError, OverflowError, RuntimeError)  # the last is torch's, for a tensor with a gradient


class HasSpaces(Protocol):
    """Environments, a dataset or a policy."""

    @property
    def observation_space(self) -> spaces.Space: ...

    @property
    def action_space(self) -> spaces.Space: ...


def parts_of(space: spaces.Space) -> dict[str, spaces.Space] | None:
    """The subspaces of a Dict or Tuple by column name, in a fixed order; None for a space of arrays."""
    if isinstance(space, spaces.Dict) and space.spaces and all(isinstance(key, str) for key in space.spaces):
        return dict(sorted(space.spaces.items()))
    if isinstance(space, spaces.Tuple) and space.spaces:
        return {str(index): part for index, part in enumerate(space.spaces)}
    if isinstance(space, _ARRAY_SPACES) and np.dtype(space.dtype).itemsize <= 8:
        return None
    raise ConfigError(
        f"Treadle cannot hold values of the space {space}. Wrap the environment so that it uses Box (of up to 64 "
        "bits), Discrete, MultiDiscrete, MultiBinary, or a Tuple or text-keyed Dict of those."
    )


def leaf_spaces(space: spaces.Space, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each space of arrays inside `space`, in the order of `parts_of`, with the column names that lead to it."""
    parts = parts_of(space)
    if parts is None:
        yield path, space
    for name, part in (parts or {}).items():
        yield from leaf_spaces(part, (*path, name))


class SpaceReader:
    """Copies values of a space into arrays with a batch axis, in the space's own dtypes."""

    def __init__(self, space: spaces.Space) -> None:
        parts = parts_of(space)
        self._space = space
        self._shape, self._dtype = space.shape or (), space.dtype
        self._whole = parts is None and np.dtype(space.dtype).kind != "f"
        key_type = int if isinstance(space, spaces.Tuple) else str
        self._parts = parts and [(name, key_type(name), SpaceReader(part)) for name, part in parts.items()]

    def one(self, value: Any) -> Any:
        """A batch of one."""
        return self.joined([value])

    def joined(self, values: Sequence[Any]) -> Any:
        batch = self.empty(len(values))
        for row, value in enumerate(values):
            self.put(batch, row, value)
        return batch

    def _copy(self, value: Any) -> Any:
        """One value of a space of arrays, checked."""
        try:
            array = self._whole_numbers(value) if self._whole else np.array(value, self._dtype)
        except _MISFITS as error:
            raise ConfigError(f"An observation does not fit its space, {self._space}: {error}") from None
        if array.shape != self._shape:
            raise ConfigError(f"An observation has shape {array.shape}, but its space is {self._space}.")
        return array

    def empty(self, count: int) -> Any:
        """Room for a batch."""
        if self._parts:
            return Columns({name: reader.empty(count) for name, _, reader in self._parts})
        return np.empty((count, *self._shape), self._dtype)

    def put(self, batch: Any, row: int, value: Any) -> None:
        if self._parts:
            for name, key, reader in self._parts:
                reader.put(batch[name], row, self._part(value, key))
        elif type(value) is np.ndarray and value.dtype is self._dtype and value.shape == self._shape:
            batch[row] = value
        else:
            batch[row] = self._copy(value)

    def batch(self, values: Any) -> Any:
        """What a vector environment returns."""
        if self._parts:
            return Columns({name: reader.batch(self._part(values, key)) for name, key, reader in self._parts})
        try:
            array = self._whole_numbers(values) if self._whole else np.array(values, self._dtype)
        except _MISFITS as error:
            raise ConfigError(f"An observation does not fit its space, {self._space}: {error}") from None
        if array.shape[1:] != self._shape:
            raise ConfigError(f"An observation has shape {array.shape[1:]}, but its space is {self._space}.")
        return array

    def _whole_numbers(self, value: Any) -> np.ndarray:
        """NumPy's own cast would make 0 of 0.8, and 44 of a 300 that is to be a byte."""
        given = np.array(value)
        if given.dtype == self._dtype:
            return given
        if given.dtype.kind not in "biuf":
            return np.array(value, self._dtype)
        with np.errstate(invalid="ignore") if given.dtype.kind == "f" else nullcontext():
            array = given.astype(self._dtype)
        if given.dtype.kind != "b" and True in (lost := array != given).tobytes():
            raise ValueError(
                f"it holds {given[lost][0]:g}, which {self._dtype} cannot. Correct the values or the space's dtype."
            )
        return array

    def _part(self, value: Any, key: str | int) -> Any:
        try:
            return value[key]
        except (LookupError, TypeError):
            raise ConfigError(f"An observation has no part {key!r}, but its space is {self._space}.") from None


def to_env_actions(space: spaces.Space, actions: np.ndarray) -> Any:
    """A copy of a policy's actions, as a vector environment takes them.

    Only environments see a Box's values clipped and rounded, and a Dict or Tuple in parts. To a policy that is one
    flat vector, with the values of each of `leaf_spaces` in turn.
    """
    if isinstance(space, spaces.Box):
        values = actions if space.dtype.kind == "f" else np.rint(actions, dtype=np.float64)
        return np.minimum(np.maximum(values, space.low), space.high).astype(space.dtype, copy=False)
    if isinstance(space, _ARRAY_SPACES):
        return actions.astype(space.dtype)
    return assembled_actions(space, split_actions(space, actions, to_env_actions))


def each_env_action(space: spaces.Space, actions: np.ndarray) -> Any:
    """The same, as a sequence of values that the space contains."""
    if isinstance(space, spaces.Discrete):
        return actions.astype(np.int64, copy=False).tolist()
    if isinstance(space, _ARRAY_SPACES):
        batch = to_env_actions(space, actions)
        return batch if space.shape else [batch[row, ...] for row in range(len(batch))]
    parts = split_actions(space, actions, each_env_action)
    return [assembled_actions(space, {name: each[row] for name, each in parts.items()}) for row in range(len(actions))]


def as_policy_actions(space: spaces.Space, actions: Any) -> np.ndarray:
    """The inverse of `to_env_actions`, for the columns that a `SpaceReader` gives."""
    if isinstance(actions, dict):
        actions = np.concatenate([part.reshape(len(part), -1) for _, part in leaves(actions)], axis=1)
    return actions.astype(no_action(space).dtype, copy=False)


def no_action(space: spaces.Space) -> np.ndarray:
    """What stands for the previous action at an episode's first step. It has the shape and dtype of a policy's."""
    whole = isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
    return np.zeros(_action_shape(space), np.int64 if whole else np.float32)


def _action_shape(space: spaces.Space) -> tuple[int, ...]:
    if space.shape is not None:
        return space.shape
    return (sum(math.prod(leaf.shape) for _, leaf in leaf_spaces(space)),)


def split_actions(space: spaces.Space, actions: Any, convert: Callable[..., Any]) -> dict[str, Any]:
    converted, start = {}, 0
    for name, part in (parts_of(space) or {}).items():
        shape = _action_shape(part)
        end = start + math.prod(shape)
        converted[name], start = convert(part, actions[:, start:end].reshape(len(actions), *shape)), end
    return converted


def assembled_actions(space: spaces.Space, parts: Mapping[str, Any]) -> Any:
    return {name: parts[name] for name in space.spaces} if isinstance(space, spaces.Dict) else tuple(parts.values())


def space_to_state(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": space.low, "high": space.high}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": space.n}
    parts = {name: space_to_state(part) for name, part in (parts_of(space) or {}).items()}
    return {"type": "Dict" if isinstance(space, spaces.Dict) else "Tuple", "parts": parts}


def space_from_state(state: Mapping[str, Any]) -> spaces.Space:
    match state["type"]:
        case "Box":
            return spaces.Box(state["low"], state["high"], dtype=state["low"].dtype)
        case "Discrete":
            return spaces.Discrete(state["n"], start=state["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(state["nvec"], dtype=state["nvec"].dtype, start=state["start"])
        case "MultiBinary":
            return spaces.MultiBinary(state["n"])
    parts = {name: space_from_state(part) for name, part in state["parts"].items()}
    return spaces.Dict(parts) if state["type"] == "Dict" else spaces.Tuple(parts[str(i)] for i in range(len(parts)))


def is_saved_space(space: spaces.Space, state: Mapping[str, Any]) -> bool:
    return space_from_state(space_to_state(space)) == space_from_state(state)


def are_same(one: spaces.Space, other: spaces.Space) -> bool:
    """Whether they are equal in all that is saved of a space."""
    return is_saved_space(one, space_to_state(other))
