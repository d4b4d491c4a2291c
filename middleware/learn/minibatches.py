"""One epoch's minibatches of about `size` rows. Each way uses every row, and copies it."""

from itertools import pairwise

import numpy as np

from engine.data.batch import as_array
from engine.data.columns import Columns, map_columns, row_count, select, take
from engine.data.transfers import device_of, take_rows, to_device

_MOST_REPEATED = 1 / 16


def shuffled_rows(rows: Columns, size: int, rng: np.random.Generator, total: int | None = None) -> list[Columns]:
    """With a `total` beyond the number of rows, random ones come a second time to make it up."""
    return _in_parts(rows, np.resize(rng.permutation(count := row_count(rows)), total or count), size)


def filled_count(count: int, size: int, fragment: int) -> int:
    """How many rows an epoch has, if `count` are left of fragments of that many.

    Steps that are spent on resets would give the last minibatch another size each time, which cannot be compiled.
    """
    missing = min(-count % size, -count % fragment)
    return count + missing if missing <= count * _MOST_REPEATED else count


def shuffled_streams(rows: Columns, size: int, rng: np.random.Generator) -> list[Columns]:
    """Each stream's rows stay together and in time order, and are `cut` where a minibatch ends."""
    parts = _in_parts(rows, np.concatenate(_shuffled_runs(as_array(rows["cut"]), rng)), size)
    for part in parts:
        part["cut"][-1:] |= True
    return parts


def shuffled_sequences(rows: Columns, size: int, length: int, rng: np.random.Generator) -> list[Columns]:
    """Minibatches of `size` rows, in sequences of `length` rows that follow each other, each `cut` at its last.

    If `length` does not divide `size`, each minibatch ends with a shorter one. So all but the last have one shape.
    """
    count = row_count(rows)
    starts = np.flatnonzero(np.arange(count) % size % length == 0)
    lengths, shuffled = np.diff(starts, append=count), starts.copy()
    for each in np.unique(lengths):
        shuffled[lengths == each] = rng.permutation(starts[lengths == each])
    cut = as_array(rows["cut"]).copy()
    cut[starts - 1] = True
    return _in_parts(Columns(rows, cut=cut), np.arange(count) + np.repeat(shuffled - starts, lengths), size)


def _shuffled_runs(last: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """The row numbers of each run that `last` ends."""
    runs = np.split(np.arange(len(last)), np.flatnonzero(last[:-1]) + 1)
    return [runs[index] for index in rng.permutation(len(runs))]


def _in_parts(rows: Columns, order: np.ndarray, size: int) -> list[Columns]:
    return _split(rows, order, list(range(size, len(order), size)))


def _split(rows: Columns, order: np.ndarray, bounds: list[int]) -> list[Columns]:
    """The rows in this order, with a new minibatch at each of `bounds`."""
    if (device := device_of(rows)) is None:
        shuffled = take(rows, order)
        return [select(shuffled, slice(*part)) for part in pairwise([0, *bounds, len(order)])]
    parts = map_columns(lambda column: column.tensor_split(bounds), to_device(take_rows(rows, order), device))
    return [select(parts, index) for index in range(len(bounds) + 1)]
