"""A policy's update: its phases, with its hooks, its normaliser, its targets and the other learners around them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from engine.data.batch import as_array
from engine.data.columns import Columns
from engine.errors import ConfigError, TreadleError
from policies.core.contract import Gradients
from policies.core.hooks import Hook, Phase
from policies.execution.data_parallel import Share, follow_lead
from policies.execution.optimizers import Optimizer, TorchOptimizer, make_optimizer
from policies.execution.policy_plan import usual_rows
from policies.execution.updater import Updater, scalar
from policies.networks.layout import drop_stale_layout

if TYPE_CHECKING:
    from policies.core.built import BuiltPolicy

_ADVICE = "Lower policy.learn.learning_rate, or set policy.normalize if observations or rewards are large."


class PolicyUpdater(Updater):
    def __init__(self, policy: BuiltPolicy) -> None:
        self._policy, hooks, plan = policy, policy.hooks, policy.compile_plan
        made = [] if hooks.update_fn else hooks.optimizer_fn(policy)
        phases = [made] if isinstance(made, Phase) else list(made)
        if len({phase.name for phase in phases}) < len(phases):
            raise ConfigError(f"{plan.name}: two phases have one name. Give each its own.")
        if bool(phases) == bool(hooks.update_fn) or (hooks.update_fn and hooks.loss_fn):
            raise ConfigError(f"{plan.name} needs either a loss_fn (or phases from optimizer_fn), or an update_fn.")
        super().__init__(policy, phases, self._optimizer, plan, advice=_ADVICE, rows=usual_rows(policy), hooks=hooks)
        if not phases or any(phase.optimizer for phase in phases):
            plan.stay_eager("only updates by Treadle's own optimisers are compiled")
        self._learners = policy.runtime.learner_group
        self._in_step = False  # with the other learners
        if self._learners is not None and policy.runtime.learners > 1:
            if not phases:
                raise ConfigError(f"{self._name} has no gradients for several learners to share. Set run.learners=1.")
            plan.stay_eager("several learners share its update")

    def update(self, batch: Columns) -> dict[str, Any]:
        if not self._hooks.update_fn:
            return super().update(batch)
        given = self._hooks.update_fn(self._policy, self._policy.normalized(batch))
        stats = {name: float(value) for name, value in (given or {}).items()}
        self._move_continuous_targets()
        self._counted()
        return stats

    def update_in_turn(self, batches: Iterable[Columns]) -> list[dict[str, float]]:
        return list(map(self.update, batches)) if self._hooks.update_fn else super().update_in_turn(batches)

    def compute_gradients(self, batch: Columns) -> tuple[Gradients, dict[str, Any]]:
        if not self._phases:
            raise TreadleError(f"{self._name} learns through its update_fn, so it has no gradients.")
        due = self._due()
        gradients: Gradients = {}

        def keep(phase: str, found: Sequence[Tensor | None]) -> None:
            gradients[phase] = [None if gradient is None else gradient.clone() for gradient in found]
            if phase != due[-1]:
                self._step(phase, found)  # a later phase sees the weights that the earlier ones left

        before = self._policy.state_dict() if len(due) > 1 else None
        try:
            outputs = self._run_phases(due, batch, keep)
        finally:
            if before is not None:
                self._policy.load_state_dict(before)
        return gradients, self._readable(due, outputs)

    def apply_gradients(self, gradients: Gradients) -> None:
        for phase, found in gradients.items():
            self._step(phase, [None if gradient is None else gradient.to(self._policy.device) for gradient in found])
        self._move_continuous_targets()
        self._counted()

    def step_on(self, loss_fn: Hook, batch: Columns) -> dict[str, Any]:
        """Several learners each take the whole step. The hooks that read a batch are for the policy's own loss."""
        if len(self._phases) != 1:
            raise TreadleError(f"{self._name} has {len(self._phases)} optimisers, and another loss needs just one.")
        (name,), policy = self._phases, self._policy
        policy.set_training(True)
        with torch.enable_grad():
            loss = self._loss(loss_fn, policy.normalized(batch))
        stats = {stat: scalar(stat, value).item() for stat, value in {"loss": loss.value, **loss.stats}.items()}
        self._check_finite(stats, self.count)
        gradients = self._gradients(name, loss.value)
        if any(each is not None and each.any() for each in gradients):  # or momentum would repeat the last step
            self._step(name, self._hooks.gradients_fn(policy, gradients) if self._hooks.gradients_fn else gradients)
        return stats if loss.priorities is None else {**stats, "priority": as_array(loss.priorities)}

    @torch.no_grad()
    def errors(self, batch: Columns, loss_fn: Hook | None = None) -> np.ndarray:
        self._policy.set_training(False)
        batch = self._prepared(batch) if loss_fn is None else self._policy.normalized(batch)
        for each in [loss_fn] if loss_fn else [phase.loss_fn for phase in self._phases.values()]:
            if (priorities := self._loss(each, batch).priorities) is not None:
                return as_array(priorities)
        raise TreadleError(f"{self._name}'s loss gives no error per row. Return Loss(value, priorities=...).")

    def _update(self, due: tuple[str, ...], batch: Columns, share: Share | None = None) -> dict[str, Tensor]:
        outputs = self._run_phases(due, batch, self._step, share)
        self._move_continuous_targets()
        if share is not None:
            share.complete(outputs)
        return outputs

    def _eager_update(self, due: tuple[str, ...], batch: Columns) -> dict[str, Tensor]:
        batch = self._policy.on_device(batch)
        return self._update(due, batch, self._share(batch))

    def _share(self, batch: Columns) -> Share | None:
        if self._learners is None or self._learners.size == 1:
            return None
        if not self._in_step:
            self._in_step = True
            follow_lead(self._policy, self._learners)
        return Share(self._policy, self._learners, batch)

    def _inputs(self, batch: Columns) -> Columns:
        self._policy.set_training(True)
        return self._prepared(batch)

    def _prepared(self, batch: Columns) -> Columns:
        batch = self._policy.normalized(batch)
        if self._hooks.prepare_batch_fn:
            given = Columns(batch)
            with torch.no_grad():
                batch.update(self._hooks.prepare_batch_fn(self._policy, batch) or {})
            drop_stale_layout(batch, given)
        return batch

    def _optimizer(self, phase: Phase) -> Optimizer | TorchOptimizer:
        parameters = [parameter for parameter in phase.parameters if parameter.requires_grad]
        rate = getattr(self._policy.coefs, phase.learning_rate)
        if phase.optimizer is None:
            learn = self._policy.cfg.learn
            return make_optimizer(parameters, rate, learn.built_in.optimizer, learn.adam_epsilon)
        return TorchOptimizer(parameters, rate, phase.optimizer)

    def _move_continuous_targets(self) -> None:
        for target in self._policy.targets:
            if target.moves_every_update:
                target.move()

    def _counted(self) -> None:
        super()._counted()
        for target in self._policy.targets:
            target.count("updates", self.count - 1, self.count)
