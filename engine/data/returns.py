"""Sums of rewards over time. Rows are in time order, one stream after another.

Only termination removes the bootstrap, through `discount`, which is gamma or 0. Any end stops a sum, through
`continues`.
"""

from typing import Any

import numpy as np

from engine.data.batch import as_array
from engine.data.columns import Columns
from engine.data.jit import kernel
from engine.data.transfers import is_on_device, to_host


def discount_of(terminated: np.ndarray, gamma: float) -> np.ndarray:
    """`gamma`, or 0 where the episode terminated."""
    return np.multiply(np.logical_not(terminated), gamma, dtype=np.float32)


def trace_ends(rows: Any) -> Any:
    """True where a row is terminated, truncated or the last of its fragment. Tensors stay tensors, for a loss."""
    return rows["terminated"] | rows["truncated"] | rows["cut"]


def trace_continues(rows: Any) -> np.ndarray:
    """True where the next row follows on: the row is not terminated, truncated or the last of its fragment."""
    return ~as_array(trace_ends(rows))


def discounted_returns(reward: Any, discount: Any, continues: Any) -> np.ndarray:
    """The discounted reward-to-go of each row, with no bootstrap. Inputs and result are [rows]."""
    reward, discount, continues = _vectors(reward, discount, continues)
    return _backward_sum(reward, discount * continues)


def fold_to_episode_ends(rows: Columns) -> np.ndarray:
    """Make `reward` and `discount` span the rest of each row's episode. Returns the last row of that, for each."""
    ends = rows.terminated | rows.truncated
    rows["reward"] = discounted_returns(rows.reward, rows.discount, ~ends)
    rows["discount"] = discounted_returns(rows.discount * ends, rows.discount, ~ends)
    return np.flatnonzero(ends)[np.cumsum(ends) - ends]


def gae(
    reward: Any, discount: Any, continues: Any, value: Any, next_value: Any, gae_lambda: float
) -> tuple[np.ndarray, np.ndarray]:
    """Generalised advantage estimates (Schulman 2016), and the value targets that go with them. All are [rows]."""
    reward, discount, continues, value, next_value = _vectors(reward, discount, continues, value, next_value)
    td_error = reward + discount * next_value - value
    advantage = discounted_returns(td_error, discount * gae_lambda, continues)
    return advantage, advantage + value


def _vectors(*columns: Any) -> list[np.ndarray]:
    if any(map(is_on_device, columns)):  # each sum needs the one after it, so they are the host's work
        columns = tuple(to_host({str(index): column for index, column in enumerate(columns)}).values())
    arrays = [np.ascontiguousarray(as_array(column), np.float32) for column in columns]
    if any(array.shape != arrays[0].shape or array.ndim != 1 for array in arrays):
        raise ValueError(f"Every column must be [rows]; got {[array.shape for array in arrays]}")
    return arrays


@kernel
def _backward_sum(term: np.ndarray, decay: np.ndarray) -> np.ndarray:
    sums = np.empty_like(term)
    following = 0.0
    for row in range(len(term) - 1, -1, -1):
        following = term[row] + decay[row] * following
        sums[row] = following
    return sums
