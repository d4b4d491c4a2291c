"""One epoch's minibatches of about `size` rows. Each way uses every row once, and copies it."""

import numpy as np

from engine.data.batch import as_array
from engine.data.columns import Columns, map_columns, row_count, select, take
from engine.data.returns import trace_ends
from engine.data.transfers import device_of, take_rows, to_device


def shuffled_rows(rows: Columns, size: int, rng: np.random.Generator) -> list[Columns]:
    return _in_parts(rows, rng.permutation(row_count(rows)), size)


def shuffled_streams(rows: Columns, size: int, rng: np.random.Generator) -> list[Columns]:
    """Each stream's rows stay together and in time order, and are `cut` where a minibatch ends."""
    parts = _in_parts(rows, np.concatenate(_shuffled_runs(as_array(rows["cut"]), rng)), size)
    for part in parts:
        part["cut"][-1:] |= True
    return parts


def shuffled_sequences(rows: Columns, size: int, length: int, rng: np.random.Generator) -> list[Columns]:
    """Whole sequences, each of up to `length` rows from one episode, and `cut` at its last.

    A sequence goes to the minibatch in which its first row falls, so sizes are off by less than `length`.
    """
    ends, numbers = as_array(trace_ends(rows)), np.arange(row_count(rows))
    piece_start = np.maximum.accumulate(np.where(np.roll(ends, 1), numbers, 0))
    cut = ends | ((numbers - piece_start + 1) % length == 0)
    sequences = _shuffled_runs(cut, rng)
    starts = np.cumsum([0, *map(len, sequences[:-1])])
    bounds = starts[1:][np.diff(starts // size) > 0]
    return _split(Columns(rows, cut=cut), np.concatenate(sequences), bounds.tolist())


def _shuffled_runs(last: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """The row numbers of each run that `last` ends."""
    runs = np.split(np.arange(len(last)), np.flatnonzero(last[:-1]) + 1)
    return [runs[index] for index in rng.permutation(len(runs))]


def _in_parts(rows: Columns, order: np.ndarray, size: int) -> list[Columns]:
    return _split(rows, order, list(range(size, len(order), size)))


def _split(rows: Columns, order: np.ndarray, bounds: list[int]) -> list[Columns]:
    """The rows in this order, with a new minibatch at each of `bounds`."""
    if (device := device_of(rows)) is None:
        return [take(rows, part) for part in np.split(order, bounds)]
    parts = map_columns(lambda column: column.tensor_split(bounds), to_device(take_rows(rows, order), device))
    return [select(parts, index) for index in range(len(bounds) + 1)]
