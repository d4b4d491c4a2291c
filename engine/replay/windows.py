"""Windows of consecutive rows, [B, n] with `valid`, and their fold into n-step rows.

Observations and other wide columns may be on a device. The columns that are summed, and the flags, are arrays.
"""

import numpy as np

from engine.data.columns import Columns, map_columns, merge_axes, select
from engine.data.layouts import swap_axes, valid_of
from engine.data.transfers import device_of, take_rows

_FROM_LAST_ROW = ("next_obs", "terminated", "truncated")
_SUMMED_FROM = ("reward", "discount", "terminated", "truncated", "valid")
_PARTS_OF_REWARD = {"env_reward", "bonus"}
SUMMED = frozenset({*_SUMMED_FROM, *_PARTS_OF_REWARD})


def until_episode_end(valid: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """`valid`, made false after each window's first ending or invalid row."""
    alive = valid.copy()
    alive[:, 1:] &= ~ends[:, :-1]
    return np.logical_and.accumulate(alive, axis=1)


def sliding_windows(fragment: Columns, length: int, starts: int) -> Columns:
    """The window from each of the first `starts` steps of a [T, envs] fragment, as [starts * envs, length]."""
    steps, envs = fragment["reward"].shape
    time = np.arange(starts).repeat(envs)[:, None] + np.arange(length)
    env = np.tile(np.arange(envs), starts)[:, None]
    windows = take_rows(merge_axes(fragment), np.minimum(time, steps - 1) * envs + env)
    ends = windows["terminated"] | windows["truncated"]
    windows["valid"] = until_episode_end(valid_of(windows) & (time < steps), ends)
    return windows


def fold_windows(windows: Columns, gamma: float) -> Columns:
    """One row per window: the discounted sum of its rewards, and the ending of its last valid row."""
    valid = windows["valid"]
    length = valid.sum(axis=1)
    reach = np.where(valid, windows["discount"], np.float32(1)).cumprod(axis=1)

    def summed(rewards: np.ndarray) -> np.ndarray:
        return rewards[:, 0] + (rewards[:, 1:] * reach[:, :-1]).sum(axis=1)

    first = {name: column for name, column in windows.items() if name not in _FROM_LAST_ROW}
    last = {name: windows[name] for name in _FROM_LAST_ROW if name in windows}
    rows = select(first, np.s_[:, 0])
    window, step = np.arange(len(valid)), np.maximum(length - 1, 0)
    if device_of(last) is None:
        rows.update(select(last, (window, step)))
    else:
        rows.update(take_rows(merge_axes(last), window * valid.shape[1] + step))
    rows["nstep_reward"] = np.where(valid, windows["reward"], np.float32(0))
    rows["reward"] = summed(rows["nstep_reward"])
    for part in windows.keys() & _PARTS_OF_REWARD:
        rows[part] = summed(np.where(valid, windows[part], np.float32(0)))
    rows["discount"] = reach[:, -1]
    rows["value_gamma"] = (gamma**length).astype(np.float32)
    return rows


def fold_sequences(sequences: Columns, n: int, gamma: float) -> Columns:
    """Fold the rewards and discounts of [B, T] sequences along T. `span` is how many rows each sum covers.

    Observations and flags stay where they are, since a recurrent network has to pass through them in order.
    """
    count, steps = sequences["reward"].shape
    summed = {name: sequences[name] for name in sequences.keys() & SUMMED}
    windows = sliding_windows(swap_axes(Columns(summed)), n, steps)
    folded = fold_windows(windows, gamma)
    folded["span"] = windows["valid"].sum(axis=1)
    folded = swap_axes(map_columns(lambda column: column.reshape(steps, count, *column.shape[1:]), folded))
    return Columns({**sequences, **{name: column for name, column in folded.items() if name not in _FROM_LAST_ROW}})
