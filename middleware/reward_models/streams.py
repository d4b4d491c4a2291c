"""Following each environment's episode from one fresh fragment to the next."""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from engine.data.columns import Columns, map_columns, merge_axes
from engine.data.transfers import device_of, take_rows
from middleware import flow

_FLAGS = {"valid", "terminated", "truncated", "restarted", "stream"}


def flags_of(fragment: Columns) -> Columns:
    """The columns that say which rows make up which episode. The host needs them."""
    return Columns({name: fragment[name] for name in fragment.keys() & _FLAGS})


def rows_at(columns: Any, places: tuple[np.ndarray, ...], shape: tuple[int, ...]) -> Any:
    """The rows at these places along the first one or two axes, which have this `shape`. They may not be a copy."""
    numbers, count, axes = np.ravel_multi_index(places, shape), math.prod(shape), len(shape)

    def taken(column: Any) -> Any:
        if type(column) is np.ndarray and column.flags.c_contiguous:  # this is several times as quick
            return column.reshape(count, *column.shape[axes:]).take(numbers, 0)
        return column[places]

    if device_of(columns) is None:
        return map_columns(taken, columns)
    columns = merge_axes(columns) if axes == 2 else columns
    return columns if np.array_equal(numbers, np.arange(count)) else take_rows(columns, numbers)


class EpisodeStates:
    """A value for each episode under way. It starts as `fresh()`, and is dropped as the episode ends."""

    def __init__(self, fresh: Callable[[], Any]) -> None:
        self._fresh = fresh
        self._by_stream: dict[int, Any] = {}

    def advance(self, fragment: Columns, visit: Callable[[Any, np.ndarray, int, bool], Any]) -> None:
        """Call `visit(value, times, env, ends)` for each run of an episode's rows. It returns the next value."""
        ends = fragment["terminated"] | fragment["truncated"]
        for env in range(ends.shape[1]):
            stream, times = flow.first_stream(fragment) + env, np.flatnonzero(fragment["valid"][:, env])
            if "restarted" in fragment and fragment["restarted"][0, env]:
                self._by_stream.pop(stream, None)
            for piece in filter(len, np.split(times, np.flatnonzero(ends[times, env]) + 1)):
                value = self._by_stream.pop(stream) if stream in self._by_stream else self._fresh()
                value = visit(value, piece, env, ended := bool(ends[piece[-1], env]))
                if not ended:
                    self._by_stream[stream] = value

    def before(self, fragment: Columns) -> list[Any]:
        """For a model that steps all environments together: each one's value as the fragment begins."""
        first, envs = flow.first_stream(fragment), fragment["valid"].shape[1]
        restarted = fragment["restarted"][0] if "restarted" in fragment else np.zeros(envs, bool)
        kept = [None if restarted[env] else self._by_stream.get(first + env) for env in range(envs)]
        return [self._fresh() if value is None else value for value in kept]

    def keep(self, fragment: Columns, values: Iterable[Any]) -> None:
        """Each environment's value as the fragment ends."""
        self._by_stream.update(enumerate(values, flow.first_stream(fragment)))

    def state_dict(self) -> dict[str, Any]:
        return {"by_stream": deepcopy(self._by_stream)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._by_stream = deepcopy(dict(state["by_stream"]))


def converted(convert: Callable[[Any], Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """The state of `EpisodeStates`, with each value converted: to or from a device."""
    return {"by_stream": {stream: convert(value) for stream, value in state["by_stream"].items()}}
