"""Stacks of frames, stored as the numbers of their frames, so that a frame which many stacks share is kept once."""

from collections.abc import Iterable, Mapping
from typing import Any
from zlib import crc32

import numpy as np

from engine.data.blocks import BlockLedger
from engine.replay.device_cache import Rows
from engine.replay.growth import SLACK, grown

_SMALLEST_FRAME = 512  # bytes; a frame's number and its entry in the index take about 150
_DEEPEST_STACK = 32


def stacking_axis(obs: np.ndarray, next_obs: np.ndarray) -> int | None:
    """The axis of a batch along which frames move back from one observation to the next, if they do."""
    for axis in (1, -1) if obs.ndim > 2 and obs.shape == next_obs.shape else ():
        now, later = np.moveaxis(obs[0], min(axis, 0), 0), np.moveaxis(next_obs[0], min(axis, 0), 0)
        fits = _can_be_shared(len(now), now.nbytes)
        if fits and any(np.array_equal(now[shift:], later[:-shift]) for shift in range(1, len(now))):
            return axis
    return None


def deepest_stack(shape: tuple[int, ...], size: int) -> int:
    """The most frames that an observation of this shape and this many bytes may turn out to be."""
    depths = (shape[0], shape[-1]) if len(shape) > 1 else ()
    return max((depth for depth in depths if depth and _can_be_shared(depth, size)), default=1)


def _can_be_shared(depth: int, size: int) -> bool:
    return depth <= _DEEPEST_STACK and size >= depth * _SMALLEST_FRAME


class FramePool:
    """Finds a frame by its checksum. When it is full, it frees the frames that no stored stack has."""

    def __init__(self, axis: int, frames: np.ndarray) -> None:
        self.axis, self.frames = axis, frames
        self.fresh: list[int] = []  # the frames that the latest `encode` wrote
        self._checksums = np.zeros(len(frames), np.uint32)
        self._unsaved = np.zeros(len(frames), bool)
        self._by_checksum: dict[int, int] = {}
        self._free = list(reversed(range(len(frames))))

    @classmethod
    def like(cls, stacks: np.ndarray, axis: int, size: int) -> "FramePool":
        return cls(axis, np.zeros((size, *np.moveaxis(stacks, axis, 1).shape[2:]), stacks.dtype))

    def encode(self, batches: Iterable[np.ndarray], stored: np.ndarray) -> list[np.ndarray]:
        """[rows, depth] frame numbers for each batch of stacks. `stored` has the numbers that are still in use."""
        encoded: list[np.ndarray] = []
        self.fresh = []
        for batch in batches:
            stacks = np.moveaxis(batch, self.axis, 1)
            encoded.append(numbers := np.zeros(stacks.shape[:2], np.int32))
            for place in np.ndindex(numbers.shape):
                if not self._free:
                    self._sweep([stored, *encoded])
                numbers[place] = self._number(stacks[place].tobytes())
        return encoded

    def locate(self, numbers: np.ndarray) -> Rows:
        """The stacks that have these frame numbers."""
        return Rows(self.frames, numbers, self._as_stacks)

    def state_dict(self, ledger: BlockLedger, key: Any) -> dict[str, Any]:
        changed = np.flatnonzero(self._unsaved)
        self._unsaved[:] = False
        return {"axis": self.axis, "frames": ledger.offer(key, self.frames, changed)}

    @classmethod
    def loaded(cls, state: Mapping[str, Any], ledger: BlockLedger, key: Any, stored: np.ndarray) -> "FramePool":
        pool = cls(state["axis"], ledger.adopt(key, state["frames"]))
        for number in np.unique(stored):
            pool._checksums[number] = crc32(pool.frames[number])
        pool._free_all_but([stored])
        return pool

    def _as_stacks(self, frames: Any) -> Any:
        """Move the axis of the stack, in an array or a tensor, to where the observation has it."""
        for axis in range(frames.ndim - self.frames.ndim, frames.ndim - 1) if self.axis == -1 else ():
            frames = frames.swapaxes(axis, axis + 1)
        return frames

    def _number(self, frame: bytes) -> int:
        checksum = crc32(frame)
        number = self._by_checksum.get(checksum)
        if number is None or self.frames[number].tobytes() != frame:
            number = self._by_checksum[checksum] = self._free.pop()
            self.frames[number] = np.frombuffer(frame, self.frames.dtype).reshape(self.frames.shape[1:])
            self._checksums[number], self._unsaved[number] = checksum, True
            self.fresh.append(number)
        return number

    def _sweep(self, in_use: list[np.ndarray]) -> None:
        self._free_all_but(in_use)
        have = len(self.frames)
        if len(self._free) <= have * SLACK:  # or the next sweep would come soon
            wanted = have + int(have * SLACK) + 1
            self.frames = grown(self.frames, wanted)
            self._checksums, self._unsaved = grown(self._checksums, wanted), grown(self._unsaved, wanted)
            self._free += reversed(range(have, wanted))

    def _free_all_but(self, in_use: list[np.ndarray]) -> None:
        used = np.zeros(len(self.frames), bool)
        for numbers in in_use:
            used[numbers] = True
        self._free = np.flatnonzero(~used)[::-1].tolist()
        self._by_checksum = dict(zip(self._checksums[used].tolist(), np.flatnonzero(used).tolist(), strict=True))
