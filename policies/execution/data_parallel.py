"""One update shared among several learners, each of which has the whole batch and works on its own rows of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from engine.data.columns import Columns, row_count, select
from engine.data.returns import trace_continues
from engine.devices import widest_float
from engine.distributed.learners import LearnerGroup

if TYPE_CHECKING:
    from policies.core.built import BuiltPolicy


class Share:
    """This learner's part in one update. Means over its rows count in proportion to their number."""

    def __init__(self, policy: BuiltPolicy, learners: LearnerGroup, batch: Columns) -> None:
        self._policy, self._learners, self._count = policy, learners, row_count(batch)
        bounds = _bounds(policy, batch, learners.size)
        if bounds is None:
            policy.compile_plan.say(
                "gets batches that cannot be split, so each learner works through the whole of those"
            )
            self._rows, self._weight, self._copies = slice(0, self._count), 1 / learners.size, learners.size
        else:
            self._rows, self._copies = slice(*bounds[learners.rank : learners.rank + 2]), 1
            self._weight = (self._rows.stop - self._rows.start) / self._count

    def rows_of(self, batch: Columns) -> Columns:
        return select(batch, self._rows)

    def average(self, gradients: Sequence[Tensor | None], parameters: Sequence[Tensor]) -> list[Tensor | None]:
        """The gradients of the whole batch. A parameter has none only if it has none in any learner."""
        filled = [torch.zeros_like(p) if g is None else g for g, p in zip(gradients, parameters, strict=True)]
        used = torch.tensor([gradient is not None for gradient in gradients], device=self._policy.device)
        *sums, used = self._sums([*(gradient * self._weight for gradient in filled), used.float()])
        return [total if is_used else None for total, is_used in zip(sums, used.tolist(), strict=True)]

    def complete(self, outputs: dict[str, Tensor]) -> None:
        """Make the stats and priorities those of the whole batch, and check that the learners still agree."""
        if "stats" in outputs:
            outputs["stats"] = outputs["stats"] * self._weight
        if "priority" in outputs:
            own, outputs["priority"] = outputs["priority"], outputs["priority"].new_zeros(self._count)
            outputs["priority"][self._rows] = own / self._copies
        prints = torch.zeros(self._learners.size, device=self._policy.device, dtype=widest_float(self._policy.device))
        prints[self._learners.rank] = sum(tensor.sum(dtype=prints.dtype) for tensor in _state(self._policy))
        *totals, prints = self._sums([*outputs.values(), prints])
        outputs.update(zip(list(outputs), totals, strict=True))
        if (prints != prints[0]).any():
            follow_lead(self._policy, self._learners)

    def _sums(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        self._learners.add_up(flat)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.reshape(like.shape).to(like.dtype) for part, like in zip(parts, tensors, strict=True)]


def follow_lead(policy: BuiltPolicy, learners: LearnerGroup) -> None:
    """Take the lead's weights. Learners part if a stage changes only the lead's, or their processors round apart."""
    for tensor in _state(policy):
        learners.copy_from_lead(tensor)


def _state(policy: BuiltPolicy) -> list[Tensor]:
    networks = [policy.model, *(target.network for target in policy.targets)]
    return [*(tensor for network in networks for tensor in network.state_dict().values()), *policy.coefs.tensors()]


def _bounds(policy: BuiltPolicy, batch: Columns, parts: int) -> list[int] | None:
    """Where each learner's rows start, and the end. None if some learner would get none."""
    count = row_count(batch)
    allowed = np.arange(0, count + 1, policy.batch_multiple)
    if policy.needs_order:
        allowed = np.intersect1d(allowed, [0, *np.flatnonzero(~trace_continues(batch)) + 1, count])
    even = np.linspace(0, count, parts + 1)
    bounds = allowed[abs(allowed - even[:, None]).argmin(axis=1)]
    return bounds.tolist() if (np.diff(bounds) > 0).all() else None
