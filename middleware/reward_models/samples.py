"""A few rows that stand for all that a run has seen."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from engine.data.batch import to_arrays
from engine.data.columns import Columns, row_count
from engine.data.transfers import join_rows, opened, take_rows, to_host

_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, and fall in step with no episode's length


class EvenSample:
    """Each row gets a key in [0, 1), and the sample is those with the lowest. They stay on their own device."""

    def __init__(self, size: int) -> None:
        self._size, self._seen, self._limit = size, 0, 1.0  # a key from the limit up can no longer be among them
        self._pieces: list[Columns] = []
        self._keys: list[float] = []

    def __len__(self) -> int:
        return min(len(self._keys), self._size)

    def add(self, rows: Columns) -> None:
        keys = np.arange(self._seen, self._seen + row_count(rows)) * _GOLDEN % 1
        self._seen += len(keys)
        if len(chosen := np.flatnonzero(keys < self._limit)):
            self._pieces.append(take_rows(opened(rows), chosen))
            self._keys += keys[chosen].tolist()
        if len(self._keys) > 2 * self._size:
            self.rows()

    def rows(self) -> Columns:
        """In the order of their keys, so any first part of them is even too."""
        if len(self._pieces) > 1 or len(self._keys) > self._size or self._keys != sorted(self._keys):
            kept = np.argsort(self._keys)[: self._size]
            self._pieces, self._keys = [take_rows(join_rows(self._pieces), kept)], np.take(self._keys, kept).tolist()
            self._limit = self._keys[-1] if len(kept) == self._size else 1.0
        return self._pieces[0]

    def state_dict(self) -> dict[str, Any]:
        pieces = [to_host(self.rows())] if self._keys else []
        return {"pieces": pieces, "keys": np.array(self._keys), "seen": self._seen}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._pieces, self._keys = list(map(to_arrays, state["pieces"])), state["keys"].tolist()
        self._seen, self._limit = state["seen"], 1.0
