"""Turning fragments ([T, envs]) and padded episodes ([episodes, T]) into rows, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from engine.data.batch import as_array
from engine.data.columns import Columns, concatenate, map_columns, merge_axes, row_count, select
from engine.data.transfers import is_on_device, take_rows


def valid_of(columns: Columns) -> np.ndarray:
    return columns["valid"] if "valid" in columns else np.ones(columns["reward"].shape, bool)


def stream_rows(columns: Columns, time_axis: int, copy: bool = True) -> tuple[Columns, np.ndarray]:
    """The valid rows, one environment or episode after another, and the number of each row's stream."""
    valid = as_array(valid_of(columns))
    if time_axis == 0 and 0 not in valid.tobytes():  # as is usual
        steps, streams = valid.shape
        stream = np.zeros(steps, np.int64) if streams == 1 else np.arange(streams).repeat(steps)
        if not copy and 1 in valid.shape:
            return select(columns, 0 if steps == 1 else np.s_[:, 0]), stream
        return map_columns(_streams_in_turn, columns), stream
    stream, time = np.nonzero(valid.T if time_axis == 0 else valid)
    flat = time * valid.shape[1] + stream if time_axis == 0 else stream * valid.shape[1] + time
    return take_rows(merge_axes(columns), flat), stream


def _streams_in_turn(column: Any) -> Any:
    turned = column.swapaxes(0, 1)
    turned = turned.clone(memory_format=torch.contiguous_format) if is_on_device(column) else turned.copy()
    return turned.reshape(column.shape[0] * column.shape[1], *column.shape[2:])


def last_of_stream(stream: np.ndarray) -> np.ndarray:
    last = np.ones(len(stream), bool)
    last[:-1] = stream[:-1] != stream[1:]
    return last


def pad_episodes(episodes: Sequence[Columns]) -> Columns:
    """[episodes, T], with zeros (so `valid` false) past each episode's end."""
    return pad_rows(concatenate(episodes), np.array([row_count(episode) for episode in episodes]))


def pad_rows(rows: Columns, lengths: np.ndarray) -> Columns:
    """The same, from the rows of one episode after another."""
    filled = np.arange(lengths.max()) < lengths[:, None]

    def pad(column: np.ndarray) -> np.ndarray:
        padded = np.zeros((*filled.shape, *column.shape[1:]), column.dtype)
        padded[filled] = column
        return padded

    return map_columns(pad, rows)


def swap_axes(columns: Columns) -> Columns:
    """[episodes, T] to [T, episodes], or back."""
    return map_columns(lambda column: column.swapaxes(0, 1), columns)
