"""Replay's observations, by place. A part that is a stack of frames is held as their numbers in a pool."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from engine.data.blocks import BlockLedger
from engine.data.columns import leaves, map_columns, map_paths, put, take
from engine.data.frames import FramePool, stacking_axis
from engine.data.jit import kernel
from engine.data.mirror import Mirror

Path = tuple[str, ...]


def stored_bytes(obs: Any, next_obs: Any) -> int:
    """About what each further observation like these will take."""
    axes = _stacking_axes(obs, next_obs)
    return sum(part[:1].nbytes // (part.shape[axes[path]] if path in axes else 1) for path, part in leaves(obs))


class Observations:
    def __init__(self, arrays: Any, pools: Mapping[Path, FramePool]) -> None:
        self._arrays, self._pools = arrays, pools

    @classmethod
    def like(cls, obs: Any, next_obs: Any, size: int) -> "Observations":
        axes = _stacking_axes(obs, next_obs)

        def empty(path: Path, part: np.ndarray) -> np.ndarray:
            if path in axes:
                return np.zeros((size, part.shape[axes[path]]), np.int32)
            return np.zeros((size, *part.shape[1:]), part.dtype)

        pools = {path: FramePool.like(part, axes[path], size) for path, part in leaves(obs) if path in axes}
        return cls(map_paths(empty, obs), pools)

    @property
    def nbytes(self) -> int:
        arrays = [array for _, array in leaves(self._arrays)] + [pool.frames for pool in self._pools.values()]
        return sum(array.nbytes for array in arrays)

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

    def write(self, places: np.ndarray, obs: Any) -> None:
        put(self._arrays, places, obs)

    def read(self, places: np.ndarray, key: str | None = None, take: Callable[[Any, Any], Any] = take) -> Any:
        parts = take(self._arrays if key is None else self._arrays[key], places)
        if not (pools := self._pools):
            return parts
        root = () if key is None else (key,)
        return map_paths(lambda path, part: pools[path].decode(part, take) if path in pools else part, parts, root)

    def make_room(self, places: int) -> None:
        for _, array in leaves(self._arrays):
            if len(array) < places:
                # In place, so that a large store is never held twice. Nothing keeps a view of it.
                array.resize((places, *array.shape[1:]), refcheck=False)

    def refresh(self, mirror: Mirror, places: np.ndarray) -> None:
        mirror.refresh(self._arrays, places)
        for pool in self._pools.values():
            mirror.refresh(pool.frames, pool.fresh)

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


def _stacking_axes(obs: Any, next_obs: Any) -> dict[Path, int]:
    later = dict(leaves(next_obs))
    found = {path: stacking_axis(part, later[path]) for path, part in leaves(obs) if path in later}
    return {path: axis for path, axis in found.items() if axis is not None}


def _as_bytes(column: np.ndarray) -> np.ndarray:
    return column.reshape(len(column), -1).view(np.uint8)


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
