"""Large arrays that checkpoints store in blocks of rows, so that a save writes only the blocks that changed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

CHANGED = ""
_SMALLEST, _LARGEST = 1 << 17, 1 << 23  # a block's bytes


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
        if key not in self._known:
            block_bytes = min(max(array.nbytes // 64, _SMALLEST), _LARGEST)
            self._known[key] = max(block_bytes // max(array[:1].nbytes, 1), 1), {}
        rows, names = self._known[key]
        names.update(dict.fromkeys(np.flatnonzero(np.bincount(changed // rows)).tolist(), CHANGED))
        return array.copy() if len(array) <= rows else Blocks(rows, names, array.copy, array)

    def adopt(self, key: Any, saved: Blocks | np.ndarray) -> np.ndarray:
        """A new array from what `offer` gave, or from its stored form."""
        self._known.pop(key, None)
        if isinstance(saved, Blocks):
            self._known[key] = saved.rows, dict(saved.names)
            return saved.read()
        self.offer(key, saved, np.arange(len(saved)))
        return saved.copy()
