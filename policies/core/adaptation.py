"""Adapting weights to one task by gradient steps, and learning through those steps (Finn 2017)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from engine.data.columns import Columns, select
from engine.errors import TreadleError
from policies.core.hooks import Hook, Loss
from policies.networks.functional import with_weights

if TYPE_CHECKING:
    from policies.core.built import BuiltPolicy

Params = Mapping[str, Tensor]


def trainable(policy: BuiltPolicy) -> dict[str, Tensor]:
    return {name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad}


def inner_step(
    policy: BuiltPolicy, params: Params, rows: Columns, differentiable: bool
) -> tuple[dict[str, Tensor], Loss]:
    """New weights, one step of plain SGD down `inner_loss_fn` from `params`, and that loss."""
    loss = _loss_at(policy, params, policy.hooks.inner_loss_fn, rows)
    gradients = torch.autograd.grad(loss.value, list(params.values()), create_graph=differentiable, allow_unused=True)
    rate = policy.coefs.inner_learning_rate
    stepped = zip(params.items(), gradients, strict=True)
    return {name: weight if slope is None else weight - rate * slope for (name, weight), slope in stepped}, loss


def after_adapting(outer_loss_fn: Hook) -> Hook:
    """A `loss_fn`: the mean over tasks of `outer_loss_fn` on a task's last round, at weights adapted to its others.

    The batch's columns `task` and `adaptation` say which round a row is of. The stats are means over tasks, and
    those of the inner loss begin with `inner_`. They keep their gradients, so that a loss can penalise one.
    """

    def loss_fn(policy: BuiltPolicy, batch: Columns) -> Loss:
        values, stats = [], dict[str, list[Tensor]]()
        for *earlier, last in rounds_by_task(batch):
            params, found = trainable(policy), list[tuple[str, Tensor]]()
            for rows in earlier:
                params, inner = inner_step(policy, params, select(batch, rows), differentiable=True)
                found += [(f"inner_{name}", value) for name, value in inner.stats.items()]
            outer = _loss_at(policy, params, outer_loss_fn, select(batch, last))
            values.append(outer.value)
            for name, value in [*found, *outer.stats.items()]:
                stats.setdefault(name, []).append(value)
        return Loss(torch.stack(values).mean(), {name: torch.stack(each).mean() for name, each in stats.items()})

    return loss_fn


def rounds_by_task(batch: Columns) -> list[list[Tensor]]:
    """For each task, the numbers of the rows in each of its rounds, the unadapted one first."""
    if "task" not in batch or "adaptation" not in batch:
        raise TreadleError(
            "A policy that adapts needs rows with the columns task and adaptation. Collect them with TaskCollector, "
            "or imagine them with imagined_task_sampler."
        )
    tasks = [torch.nonzero(batch.task == task).squeeze(1) for task in batch.task.unique()]
    return [[rows[batch.adaptation[rows] == step] for step in batch.adaptation[rows].unique()] for rows in tasks]


def _loss_at(policy: BuiltPolicy, params: Params, loss_fn: Hook, rows: Columns) -> Loss:
    loss = with_weights(policy.model, params, loss_fn, policy, rows)
    loss = loss if isinstance(loss, Loss) else Loss(loss)
    if not isinstance(loss.value, Tensor) or loss.value.ndim or not loss.value.requires_grad:
        raise TreadleError(
            f"{type(policy).__name__}'s inner and outer losses should each be a scalar tensor that depends on the "
            "model. Compute it from the model's output, and take its mean."
        )
    return loss
