"""Replay's bookkeeping: which slot holds which row, and how rows join into episodes. It holds no data.

Each stream has a ring of slots. A row's `serial` counts its stream's rows from 0. `successor[slot]` says where the
row's next observation is: in the following row's slot or, for the latest row of an episode, in a spare place
numbered from `size` up. So each observation is kept once, and a window is a walk along `successor`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from engine.data.blocks import BlockLedger
from engine.data.jit import kernel
from engine.errors import TreadleError

_FREE = -1
_BY_SLOT = ("serial", "successor", "episode")
_SMALL = ("pushed", "running", "first_serial", "last_slot", "_free")


class Rings:
    ROW_BYTES = 28

    def __init__(self, size: int, streams: int) -> None:
        self.size = size
        self.capacity = size // streams + (np.arange(streams) < size % streams)
        self.offset = np.cumsum(self.capacity) - self.capacity
        self.pushed = np.zeros(streams, np.int64)
        self.running = np.zeros(streams, bool)  # the stream's latest row did not end its episode
        self.stream = np.repeat(np.arange(streams, dtype=np.int32), self.capacity)
        self.serial = np.zeros(size, np.int64)
        self.successor = np.zeros(size, np.int64)
        self.episode = np.zeros(size, np.int64)  # an episode is named by its spare place
        self.first_serial = np.zeros(0, np.int64)  # of each episode
        self.last_slot = np.zeros(0, np.int64)
        self._free = np.zeros(0, np.int64)  # a stack of unused spare places
        self.episodes = 0
        self.rows = 0

    @property
    def places(self) -> int:
        """How many observations there must be room for."""
        return self.size + len(self.last_slot)

    def latest_places(self) -> np.ndarray:
        """Where each stream's latest next observation is."""
        _latest_places(places := np.empty_like(self.pushed), self.successor, self.capacity, self.offset, self.pushed)
        return places

    def latest_slots(self, steps: int, streams: int) -> np.ndarray:
        """Those of the latest `steps` rows of the first `streams` that have any, one stream after another."""
        filled = np.minimum(self.pushed, self.capacity)
        return np.concatenate(
            [
                self.offset[each] + (self.pushed[each] + np.arange(-min(filled[each], steps), 0)) % self.capacity[each]
                for each in np.flatnonzero(filled)[:streams]
            ]
        )

    def append(self, streams: np.ndarray, follows: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Give each new row a slot. `follows` is true where its observation is its stream's last `next_obs`."""
        if self.episodes + 2 * len(streams) + len(self.pushed) > len(self.last_slot):
            self._reserve(min(self.episodes + int(np.count_nonzero(ends | ~follows)) * 2 + len(self.pushed), self.size))
        slots = np.empty(len(streams), np.int64)
        self.episodes, self.rows = _append(
            slots, streams, follows, ends, self.capacity, self.offset, self.pushed, self.running, self.serial,
            self.successor, self.episode, self.first_serial, self.last_slot, self._free, self.episodes,
        )  # fmt: skip
        return slots

    def slots_at(self, fractions: np.ndarray) -> np.ndarray:
        """The filled slot at each fraction of the way through all of them."""
        slots = np.empty(len(fractions), np.int64)
        _slots_at(slots, fractions, self.rows, self.capacity, self.offset, self.pushed)
        return slots

    def windows(self, slots: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """[B, length] slots and their validity. Past the end of a window, its last slot repeats."""
        return _windows(slots, length, self.successor)

    def episode_span(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many stored rows of its episode come before each row, and how many after."""
        episode, stream, serial = self.episode[slots], self.stream[slots], self.serial[slots]
        oldest = np.maximum(self.first_serial[episode], (self.pushed - self.capacity)[stream])
        return serial - oldest, self.serial[self.last_slot[episode]] - serial

    def episode_step(self, slots: np.ndarray) -> np.ndarray:
        """How many rows of its episode came before each row, whether or not they are still stored."""
        return self.serial[slots] - self.first_serial[self.episode[slots]]

    def shift(self, slots: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The slot that many steps later, or earlier, in the same stream."""
        stream = self.stream[slots]
        return self.offset[stream] + (self.serial[slots] + steps) % self.capacity[stream]

    def episode_ends(self) -> np.ndarray:
        """The slot of each stored episode's latest row."""
        return self.last_slot[self.last_slot != _FREE]

    def row_ids(self, slots: np.ndarray) -> np.ndarray:
        """Numbers that no other row will ever have, even in the same slot."""
        return self.serial[slots] // self.capacity[self.stream[slots]] * self.size + slots

    def state_dict(self, ledger: BlockLedger, written: np.ndarray) -> dict[str, Any]:
        changed = np.concatenate([written, self.shift(written, np.array(-1))])  # a row sets the successor before it
        state = {name: ledger.offer(name, getattr(self, name), changed) for name in _BY_SLOT}
        return {**state, **{name.lstrip("_"): getattr(self, name).copy() for name in _SMALL}, "episodes": self.episodes}

    def load_state_dict(self, ledger: BlockLedger, state: Mapping[str, Any]) -> None:
        vars(self).update({name: ledger.adopt(name, state[name]) for name in _BY_SLOT})
        vars(self).update({name: state[name.lstrip("_")].copy() for name in _SMALL})
        self.episodes, self.rows = state["episodes"], int(np.minimum(self.pushed, self.capacity).sum())
        self._check_bounds()

    def _check_bounds(self) -> None:
        """The kernels check no index, and a checkpoint can come from anyone."""
        spare, streams = len(self.last_slot), len(self.capacity)
        lengths = [self.size] * 3 + [streams] * 2 + [spare] * 3
        arrays = [getattr(self, name) for name in (*_BY_SLOT, *_SMALL)]
        bounds = (self.successor, self.places), (self.episode, spare), (self._free, spare), (self.pushed, np.inf)
        if not (
            [each.shape for each in arrays] == [(length,) for length in lengths]
            and all(0 <= each.min() <= each.max() < end for each, end in bounds)
            and self.episodes == np.count_nonzero(self.last_slot != _FREE)
        ):
            raise TreadleError("The saved replay's index is not one that Treadle wrote.")

    def _reserve(self, episodes: int) -> None:
        have = len(self.last_slot)
        if episodes <= have:
            return
        extra = max(episodes - have, have // 4)
        self.first_serial = np.concatenate([self.first_serial, np.zeros(extra, np.int64)])
        self.last_slot = np.concatenate([self.last_slot, np.full(extra, _FREE)])
        self._free = np.concatenate([self._free, np.arange(have, have + extra)])


# Those that run at every step fill an array that they are given, since numba takes microseconds to return one.


@kernel
def _latest_places(
    places: np.ndarray, successor: np.ndarray, capacity: np.ndarray, offset: np.ndarray, pushed: np.ndarray
) -> None:
    for stream in range(len(places)):
        places[stream] = successor[offset[stream] + (pushed[stream] - 1) % capacity[stream]]


@kernel
def _append(
    slots: np.ndarray, streams: np.ndarray, follows: np.ndarray, ends: np.ndarray, capacity: np.ndarray,
    offset: np.ndarray, pushed: np.ndarray, running: np.ndarray, serial: np.ndarray, successor: np.ndarray,
    episode: np.ndarray, first_serial: np.ndarray, last_slot: np.ndarray, free: np.ndarray, episodes: int,
) -> tuple[int, int]:  # fmt: skip
    size = len(serial)
    for row in range(len(streams)):
        stream = streams[row]
        count = pushed[stream]
        slot = offset[stream] + count % capacity[stream]
        previous = offset[stream] + (count - 1) % capacity[stream]
        if count >= capacity[stream] and successor[slot] >= size:  # the last row of an old episode is overwritten
            episodes -= 1
            free[episodes] = episode[slot]
            last_slot[episode[slot]] = _FREE
        if running[stream] and follows[row] and previous != slot:
            place = episode[previous]
            successor[previous] = slot
        else:
            place = free[episodes]
            episodes += 1
            first_serial[place] = count
        serial[slot], episode[slot], successor[slot] = count, place, size + place
        last_slot[place] = slots[row] = slot
        running[stream] = not ends[row]
        pushed[stream] += 1
    return episodes, np.minimum(pushed, capacity).sum()


@kernel
def _slots_at(
    slots: np.ndarray, fractions: np.ndarray, rows: int, capacity: np.ndarray, offset: np.ndarray, pushed: np.ndarray
) -> None:
    filled = np.minimum(pushed, capacity)
    totals = np.cumsum(filled)
    for index in range(len(fractions)):
        rank = min(int(fractions[index] * rows), rows - 1)
        stream = np.searchsorted(totals, rank, side="right")
        slots[index] = offset[stream] + rank - (totals[stream] - filled[stream])


@kernel
def _windows(starts: np.ndarray, length: int, successor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    slots = np.empty((len(starts), length), np.int64)
    valid = np.empty((len(starts), length), np.bool_)
    for row in range(len(starts)):
        slot, alive = starts[row], True
        for step in range(length):
            slots[row, step], valid[row, step] = slot, alive
            alive = successor[slot] < len(successor)
            if alive:
                slot = successor[slot]
    return slots, valid
