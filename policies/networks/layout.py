"""Rows in time order, in shapes that compiled code can fix.

Where episodes end differs from batch to batch. So before an update the host counts them, and adds a column with
no values, whose shape says how much room they need. Which rows go where is then worked out in tensors.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.data.batch import as_array
from engine.data.columns import Columns
from engine.data.returns import trace_ends
from engine.data.transfers import indexable

Pick = Callable[[Tensor], Tensor]

END_FLAGS = frozenset({"terminated", "truncated", "cut"})
_COLUMN = "_layout"
_ROWS_FOR_AN_END = 8  # a batch with more ends than one in this many rows has room for all its rows


class Layout(NamedTuple):
    """A sequence is the rows up to a `cut`. It may hold the end of one episode and the start of the next."""

    sequences: int
    steps: int  # of the longest
    ends: int  # rows that the next one does not follow on from

    @classmethod
    def measure(cls, batch: Columns, unrolls: bool) -> "Layout":
        """Sizes are rounded up to a few, since each is compiled."""
        count = len(batch.cut)
        room = count // _ROWS_FOR_AN_END
        # A loss that is given its targets reads no next values, and one size will do.
        has_few = "value_target" not in batch and np.count_nonzero(as_array(trace_ends(batch))[:-1]) < room
        ends = room if has_few else count
        if not unrolls:
            return cls(0, 0, ends)
        lengths = np.diff(np.flatnonzero(as_array(batch.cut)[:-1]), prepend=-1, append=count - 1)
        sequences, steps = len(lengths), int(lengths.max())
        if (lengths[:-1] == steps).all():
            return cls(sequences, steps, ends)
        return cls(_rounded_up(sequences), _rounded_up(steps), ends)

    @classmethod
    def of(cls, batch: Columns) -> "Layout | None":
        return cls(*batch[_COLUMN].shape[1:-1]) if _COLUMN in batch else None

    def added_to(self, batch: Columns) -> Columns:
        return Columns(batch, **{_COLUMN: np.empty((len(batch.cut), *self, 0), bool)})


def drop_stale_layout(batch: Columns, measured: Columns) -> None:
    """A layout holds only for the ends that it was measured on."""
    if any(batch.get(name) is not measured.get(name) for name in END_FLAGS):
        batch.pop(_COLUMN, None)


def or_last(flags: Tensor) -> Tensor:
    """The batch's last row ends whatever it is in."""
    return flags | (torch.arange(len(flags), device=flags.device) == len(flags) - 1)


def flagged_rows(flags: Tensor, room: int) -> Tensor:
    """[room]: the numbers of the rows that are true, and after them that of the last row."""
    return torch.searchsorted(flags.cumsum(0), torch.arange(1, room + 1, device=flags.device)).clamp(max=len(flags) - 1)


def picking(rows: Tensor) -> Pick:
    def pick(column: Tensor) -> Tensor:
        signed = indexable(column)
        return column.index_select(0, rows) if signed is column else signed.index_select(0, rows).view(column.dtype)

    return pick


def at_next_obs(batch: Columns, at_obs: Tensor, compute: Callable[[Pick], Tensor]) -> Tensor:
    """What `at_obs` would be at each row's `next_obs`: the following row's own, but for the ends.

    `compute` gives it for those, and is handed a function that picks them from a column.
    """
    ends, layout = or_last(trace_ends(batch)), Layout.of(batch)
    if layout is None or layout.ends >= len(ends):
        computed = compute(lambda column: column)
    else:
        at_ends = compute(picking(flagged_rows(ends, layout.ends)))
        computed = at_ends.index_select(0, (ends.cumsum(0) - 1).clamp(min=0))
    return where_rows(ends, computed, torch.cat([at_obs[1:], at_obs[-1:]]))


def where_rows(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(rows.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, other)


def _rounded_up(size: int) -> int:
    """By less than a quarter."""
    unit = 1 << max(size.bit_length() - 3, 0)
    return -(-size // unit) * unit
