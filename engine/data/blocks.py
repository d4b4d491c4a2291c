"""Large arrays that checkpoints store in blocks of rows, so that a save writes only the blocks that changed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

CHANGED = ""
_SMALLEST, _LARGEST = 1 << 17, 1 << 23  # a block's bytes, where the changes lie together
_FINEST, _MOST_BLOCKS = 1 << 12, 1 << 14  # where they lie apart, as in the rings of many environments
_FILE = 1 << 15  # the bytes that are worth writing to save a file, each of which takes milliseconds


@dataclass(eq=False)
class Blocks:
    """`names` has, by block number, the name under which each was last stored, or CHANGED. The rest hold zeros."""

    rows: int  # in a block
    names: dict[int, str]
    read: Callable[[], np.ndarray]  # gives a new array
    live: np.ndarray | None = None  # the owner's own array, if these did not come from a checkpoint

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.read()


class BlockLedger:
    """What an owner of large arrays remembers from one save to the next."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[int, dict[int, str]]] = {}

    def offer(self, key: Any, array: np.ndarray, changed: np.ndarray) -> Blocks | np.ndarray:
        """`array` for a `state_dict`, uncopied. `changed` has the rows that were written since the last offer."""
        fitting = _rows_in_a_block(array, changed)
        rows, names = self._known.setdefault(key, (fitting, {}))
        names.update(dict.fromkeys(_blocks_of(changed, rows).tolist(), CHANGED))
        # The first save may have been an early one. If much is to be written anyway, all goes into fewer files.
        if (factor := fitting // rows) >= 4 and 4 * list(names.values()).count(CHANGED) > len(names):
            rows, names = self._known[key] = rows * factor, dict.fromkeys((each // factor for each in names), CHANGED)
        return array.copy() if len(array) <= rows else Blocks(rows, names, array.copy, array)

    def adopt(self, key: Any, saved: Blocks | np.ndarray) -> np.ndarray:
        """A new array from what `offer` gave, or from its stored form."""
        self._known.pop(key, None)
        if isinstance(saved, Blocks):
            self._known[key] = saved.rows, dict(saved.names)
            return saved.read()
        self.offer(key, saved, np.arange(len(saved)))
        return saved.copy()


def _rows_in_a_block(array: np.ndarray, changed: np.ndarray) -> int:
    """The most that cost little more than the cheapest size would, in bytes and in files, to save these changes."""
    row_bytes = max(array[:1].nbytes, 1)
    rows = max(min(max(array.nbytes // 64, _SMALLEST), _LARGEST) // row_bytes, 1)
    finest = max(max(array.nbytes // _MOST_BLOCKS, _FINEST) // row_bytes, 1)
    starts = _blocks_of(changed, finest) * finest
    sizes = [rows >> halvings for halvings in range(rows.bit_length()) if not halvings or rows >> halvings >= finest]
    costs = {size: len(_blocks_of(starts, size)) * (size * row_bytes + _FILE) for size in sizes}
    enough = max(1.5 * min(costs.values()), 4 * (rows * row_bytes + _FILE))  # a few whole blocks are not worth more
    return max(size for size, cost in costs.items() if cost <= enough)


def _blocks_of(numbers: np.ndarray, rows: int) -> np.ndarray:
    return np.flatnonzero(np.bincount(numbers // rows))
