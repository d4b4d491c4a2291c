"""V-trace (Espeholt 2018), in torch so that it is compiled with the loss. Rows are one stream after another."""

import torch
import torch.nn.functional as F
from torch import Tensor

from policies.losses.shapes import check_rows
from policies.losses.temporal_difference import td_error


@torch.no_grad()
def vtrace(
    reward: Tensor,
    discount: Tensor,
    continues: Tensor,
    value: Tensor,
    next_value: Tensor,
    ratio: Tensor,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
    trace_lambda: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Advantages and value targets for rows from an older policy, with no gradient. All are [rows].

    `ratio` is each action's probability now over then. The advantages are already weighted by it, clipped.
    """
    check_rows(reward=reward, continues=continues, ratio=ratio)
    error = td_error(value, reward, discount, next_value)
    rho, c = ratio.clamp(max=rho_clip), trace_lambda * ratio.clamp(max=c_clip)
    onward = discount * continues
    correction = _backward_sum(rho * error, onward * c)
    return rho * (error + onward * _ahead(correction, 1)), value + correction


def _backward_sum(term: Tensor, decay: Tensor) -> Tensor:
    """sums[t] = term[t] + decay[t] * sums[t + 1]. Each round doubles the rows summed, so the trace stays short."""
    sums, reach = term, 1
    while reach < len(term):
        sums, decay = sums + decay * _ahead(sums, reach), decay * _ahead(decay, reach)
        reach *= 2
    return sums


def _ahead(column: Tensor, rows: int) -> Tensor:
    return F.pad(column[rows:], (0, rows))
