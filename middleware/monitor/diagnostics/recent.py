"""The transitions that the diagnostics look at, and the returns that they realised."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from engine.data.columns import Columns, select
from engine.data.layouts import last_of_stream, stream_rows
from engine.data.returns import fold_to_episode_ends
from engine.data.transfers import opened, take_rows, to_host
from engine.replay.buffer import ReplayBuffer
from engine.runner.context import Context, peek
from middleware import flow

_MOST_ROWS = 4_096
_LATEST_STEPS, _MOST_STREAMS = 1_000, 4  # of replay
_NARROW = ("reward", "discount", "terminated", "truncated", "cut", "value", "value_target")
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Recent(NamedTuple):
    """Observations are large, and may be on a device, so only the few that are needed are read."""

    narrow: Columns  # the rewards and flags of all rows, on the host. With `cut`, they are in time order
    read: Callable[[np.ndarray], Columns]  # from row numbers to what a network needs of those rows


class Stretches(NamedTuple):
    """From each of some rows to the end of its episode, or as far as that is recorded."""

    reward: np.ndarray  # the discounted sum
    discount: np.ndarray  # of what comes after; 0 if the episode terminated
    end: np.ndarray  # the row whose value stands for what comes after


def trained_rows(ctx: Context) -> Columns | None:
    batch = opened(batch) if (batch := peek(ctx, "train_data")) is not None else None
    return batch if isinstance(batch, Columns) and "reward" in batch else None


def in_context(ctx: Context) -> Recent | None:
    """This iteration's batch, or failing that what it collected."""
    rows = trained_rows(ctx)
    if rows is None:
        name, fresh = flow.collected(ctx)
        if fresh is None or "reward" not in (columns := opened(fresh)):
            return None
        rows, stream = stream_rows(columns, flow.TIME_AXIS[name])
        rows["cut"] = last_of_stream(stream)
    if rows.reward.ndim != 1 or not len(rows.reward):
        return None
    narrow = to_host(select(_only(_NARROW, rows), slice(_MOST_ROWS)))
    return Recent(narrow, partial(take_rows, _present(rows)))


def in_replay(buffer_: ReplayBuffer) -> Recent | None:
    """The latest steps of a few environments. A fragment is too short to show what followed an action."""
    if not len(buffer_):
        return None
    slots = buffer_.rings.latest_slots(_LATEST_STEPS, _MOST_STREAMS)
    narrow = _only(_NARROW, buffer_.locate_rows(slots))
    if not buffer_.folded:
        narrow["cut"] = buffer_.rings.successor[slots] != np.append(slots[1:], -1)
    return Recent(narrow, lambda rows: buffer_.take(_present(buffer_.locate_rows(slots[rows]))))


def spread_over(count: int, most: int) -> np.ndarray:
    """Row numbers that need no random draw. An even stride could meet the same step of every environment."""
    return np.arange(count) if count <= most else (np.arange(most) * _GOLDEN_RATIO % 1 * count).astype(np.int64)


def stretches_from(narrow: Columns, starts: np.ndarray) -> Stretches:
    """Where an episode is cut short, the value of its last row takes the place of that row's reward."""
    stops = (narrow.truncated | narrow.cut) & ~narrow.terminated
    stops[-1] = not narrow.terminated[-1]
    rows = Columns(terminated=narrow.terminated, truncated=stops)
    rows.update(reward=np.where(stops, 0, narrow.reward), discount=np.where(stops, 1, narrow.discount))
    ends = fold_to_episode_ends(rows)
    return Stretches(rows.reward[starts], rows.discount[starts], ends[starts])


def predicted_and_realised(stretches: Stretches, q: np.ndarray, q_at_end: np.ndarray) -> tuple[float, float] | None:
    """The mean return that the Q-values promised over these stretches, and the one that came.

    A stretch that is cut short holds only the share 1 - discount of a return, so both sums are scaled up for that.
    To keep only the episodes that ended would favour the short ones.
    """
    if (share := float((1 - stretches.discount).sum())) <= 0:
        return None
    return float((q - stretches.discount * q_at_end).sum()) / share, float(stretches.reward.sum()) / share


def _present(columns: Columns) -> Columns:
    return Columns({name: column for name, column in columns.items() if name != "next_obs"})


def _only(names: tuple[str, ...], columns: Columns) -> Columns:
    return Columns({name: columns[name] for name in names if name in columns})
