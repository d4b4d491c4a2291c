"""Turning fragments ([T, envs]) and padded episodes ([episodes, T]) into rows, and back."""

from collections.abc import Sequence

import numpy as np

from engine.data.columns import Columns, concatenate, map_columns, merge_axes, row_count, take


def valid_of(columns: Columns) -> np.ndarray:
    return columns["valid"] if "valid" in columns else np.ones(columns["reward"].shape, bool)


def stream_rows(columns: Columns, time_axis: int) -> tuple[Columns, np.ndarray]:
    """A copy of the valid rows, one environment or episode after another, and the number of each row's stream."""
    valid = valid_of(columns)
    if time_axis == 0 and valid.shape[1] == 1 and 0 not in valid.tobytes():  # as one environment's steps usually are
        return map_columns(lambda column: column[:, 0].copy(), columns), np.zeros(len(valid), np.int64)
    stream, time = np.nonzero(valid.T if time_axis == 0 else valid)
    flat = time * valid.shape[1] + stream if time_axis == 0 else stream * valid.shape[1] + time
    return take(merge_axes(columns), flat), stream


def last_of_stream(stream: np.ndarray) -> np.ndarray:
    last = np.ones(len(stream), bool)
    last[:-1] = stream[:-1] != stream[1:]
    return last


def pad_episodes(episodes: Sequence[Columns]) -> Columns:
    """[episodes, T], with zeros (so `valid` false) past each episode's end."""
    lengths = np.array([row_count(episode) for episode in episodes])
    filled = np.arange(lengths.max()) < lengths[:, None]

    def pad(column: np.ndarray) -> np.ndarray:
        padded = np.zeros((*filled.shape, *column.shape[1:]), column.dtype)
        padded[filled] = column
        return padded

    return map_columns(pad, concatenate(episodes))


def swap_axes(columns: Columns) -> Columns:
    """[episodes, T] to [T, episodes], or back."""
    return map_columns(lambda column: column.swapaxes(0, 1), columns)
