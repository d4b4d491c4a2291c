"""Replay's observations, by place. A part that is a stack of frames is held as their numbers in a pool."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data.blocks import BlockLedger
from engine.data.columns import leaves, map_columns, map_paths, put, take
from engine.data.jit import kernel
from engine.replay.device_cache import Rows
from engine.replay.frames import FramePool, stacking_axis
from engine.replay.growth import SLACK, grown

Path = tuple[str, ...]


def stored_bytes(obs: Any, axes: Mapping[Path, int]) -> int:
    """About what each further observation like these will take."""
    return sum(part[:1].nbytes // (part.shape[axes[path]] if path in axes else 1) for path, part in leaves(obs))


class Observations:
    def __init__(self, arrays: Any, pools: Mapping[Path, FramePool]) -> None:
        self._arrays, self._pools = arrays, pools
        self._places = min((len(array) for _, array in leaves(arrays)), default=0)

    @classmethod
    def like(cls, obs: Any, axes: Mapping[Path, int], size: int) -> "Observations":
        places = size + int(size * SLACK)  # the spare ones are for the observations that end episodes

        def empty(path: Path, part: np.ndarray) -> np.ndarray:
            if path in axes:
                return np.zeros((places, part.shape[axes[path]]), np.int32)
            return np.zeros((places, *part.shape[1:]), part.dtype)

        frames = places + int(size * SLACK)  # a pool grows if less than that share of it is free
        pools = {path: FramePool.like(part, axes[path], frames) for path, part in leaves(obs) if path in axes}
        return cls(map_paths(empty, obs), pools)

    @property
    def nbytes(self) -> int:
        arrays = [array for _, array in leaves(self._arrays)] + [pool.frames for pool in self._pools.values()]
        return sum(array.nbytes for array in arrays)

    @property
    def stores(self) -> list[np.ndarray]:
        """The array that holds each part's values. One that grows is replaced."""
        return [self._pools[path].frames if path in self._pools else array for path, array in leaves(self._arrays)]

    @property
    def shares_frames(self) -> bool:
        return bool(self._pools)

    def encoded(self, obs: Any, next_obs: Any) -> tuple[Any, Any]:
        """Both as `follows` and `write` take them."""
        if not self._pools:
            return obs, next_obs
        now, later, stored = (dict(leaves(each)) for each in (obs, next_obs, self._arrays))
        for path, pool in self._pools.items():
            now[path], later[path] = pool.encode([now[path], later[path]], stored[path])
        return map_paths(lambda path, _: now[path], obs), map_paths(lambda path, _: later[path], obs)

    def follows(self, obs: Any, next_obs: Any, stream: np.ndarray, latest: np.ndarray) -> np.ndarray:
        """Whether each row starts where its stream's last row ended, so that the two can share that observation."""
        follows = np.ones(len(stream), bool)

        def compare(start: np.ndarray, end: np.ndarray, store: np.ndarray) -> None:
            _keep_if_equal(follows, stream, latest, _as_bytes(start), _as_bytes(end), _as_bytes(store))

        map_columns(compare, obs, next_obs, self._arrays)
        return follows

    def write(self, places: np.ndarray | slice, obs: Any) -> None:
        put(self._arrays, places, obs)

    def read(self, places: np.ndarray, key: str | None = None) -> Any:
        if self._pools:
            return map_columns(Rows.on_host, self.locate(places, key))
        return take(self._arrays if key is None else self._arrays[key], places)

    def locate(self, places: np.ndarray, key: str | None = None) -> Any:
        """What `read` gives, as `Rows`."""

        def rows(path: Path, array: np.ndarray) -> Rows:
            return self._pools[path].locate(array.take(places, 0)) if path in self._pools else Rows(array, places)

        return map_paths(rows, self._arrays) if key is None else map_paths(rows, self._arrays[key], (key,))

    def written(self, places: np.ndarray) -> list[Rows]:
        """Where the values lie that are new since `encoded`, if these places were written."""
        plain = [Rows(array, places) for path, array in leaves(self._arrays) if path not in self._pools]
        return plain + [Rows(pool.frames, np.array(pool.fresh, np.int64)) for pool in self._pools.values()]

    def make_room(self, places: int) -> None:
        if places > self._places:
            self._places = max(places, self._places + int(self._places * SLACK))
            self._arrays = map_columns(lambda array: grown(array, self._places), self._arrays)

    def state_dict(self, ledger: BlockLedger, written: np.ndarray) -> dict[str, Any]:
        state = {"obs": map_paths(lambda path, array: ledger.offer(path, array, written), self._arrays, ("obs",))}
        pools = [{"path": path, **pool.state_dict(ledger, ("pools", *path))} for path, pool in self._pools.items()]
        return {**state, "pools": pools} if pools else state

    @classmethod
    def loaded(cls, ledger: BlockLedger, state: Mapping[str, Any]) -> "Observations":
        arrays, pools = map_paths(ledger.adopt, state["obs"], ("obs",)), {}
        for saved in state.get("pools", ()):
            path = tuple(saved["path"])
            pools[path] = FramePool.loaded(saved, ledger, ("pools", *path), dict(leaves(arrays))[path])
        return cls(arrays, pools)


def follows_on_device(obs: Any, next_obs: Any, latest: Any) -> Tensor:
    """[T, envs]: whether each row starts where the one above it ended, or for the first, at its stream's `latest`."""

    def same(start: Tensor, end: Tensor, stored: Tensor) -> Tensor:
        equal = torch.cat([start[:1] == stored.to(start.dtype), start[1:] == end[:-1]])
        return equal.unsqueeze(2).flatten(2).all(2)

    return torch.stack([each for _, each in leaves(map_columns(same, obs, next_obs, latest))]).all(0)


def stacking_axes(obs: Any, next_obs: Any) -> dict[Path, int]:
    later = dict(leaves(next_obs))
    found = {path: stacking_axis(part, later[path]) for path, part in leaves(obs) if path in later}
    return {path: axis for path, axis in found.items() if axis is not None}


def _as_bytes(column: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(column).reshape(len(column), -1).view(np.uint8)


@kernel
def _keep_if_equal(
    follows: np.ndarray,
    stream: np.ndarray,
    latest: np.ndarray,
    obs: np.ndarray,
    next_obs: np.ndarray,
    store: np.ndarray,
) -> None:
    for row in range(len(stream)):
        previous = next_obs[row - 1] if row and stream[row - 1] == stream[row] else store[latest[stream[row]]]
        for byte in range(len(previous)):
            follows[row] &= previous[byte] == obs[row, byte]
