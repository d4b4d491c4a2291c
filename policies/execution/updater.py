"""One update (losses, gradients, clipping, optimisers, targets), written once and run eagerly or compiled."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from engine.data.batch import as_array
from engine.data.columns import Columns
from engine.data.transfers import to_host
from engine.errors import ConfigError, NonFiniteError, TreadleError
from policies.core.contract import Gradients
from policies.core.hooks import Hook, Loss, Phase
from policies.execution.compile_plan import UPDATE
from policies.execution.compiled import compiled
from policies.execution.data_parallel import Share, follow_lead
from policies.execution.optimizers import Optimizer, TorchOptimizer, make_optimizer

if TYPE_CHECKING:
    from policies.core.built import BuiltPolicy

STEADY_UPDATES = 100  # in a row on one row count, after which it is compiled too


class Updater:
    def __init__(self, policy: BuiltPolicy) -> None:
        self.count = 0
        self._policy, self._hooks, self._name = policy, policy.hooks, type(policy).__name__
        made = [] if self._hooks.update_fn else self._hooks.optimizer_fn(policy)
        phases = [made] if isinstance(made, Phase) else list(made)
        self._phases = {phase.name: phase for phase in phases}
        if len(self._phases) < len(phases):
            raise ConfigError(f"{self._name}: two phases have one name. Give each its own.")
        if bool(phases) == bool(self._hooks.update_fn) or (self._hooks.update_fn and self._hooks.loss_fn):
            raise ConfigError(f"{self._name} needs either a loss_fn (or phases from optimizer_fn), or an update_fn.")
        self.optimizers = {phase.name: self._optimizer(phase) for phase in phases}
        if not phases or any(phase.optimizer for phase in phases):
            policy.compile_plan.stay_eager("only updates by Treadle's own optimisers are compiled")
        self._learners = policy.runtime.learner_group
        self._in_step = False  # with the other learners
        if self._learners is not None and policy.runtime.learners > 1:
            if not phases:
                raise ConfigError(f"{self._name} has no gradients for several learners to share. Set run.learners=1.")
            policy.compile_plan.stay_eager("several learners share its update")
        self._stat_names: dict[tuple[str, ...], list[str]] = {}
        names, size = self._stat_names.__getitem__, policy.cfg.learn.batch_size
        self._compiled = compiled(
            self._update, policy.compile_plan, UPDATE, rows=size, patience=STEADY_UPDATES, stat_names=names
        )

    def update(self, batch: Columns) -> dict[str, Any]:
        if self._hooks.update_fn:
            given = self._hooks.update_fn(self._policy, self._policy.normalized(batch))
            stats = {name: float(value) for name, value in (given or {}).items()}
            self._move_continuous_targets()
        else:
            due = self._due()
            stats = self._readable(due, self._started(due, batch))
        self._counted()
        return stats

    def update_in_turn(self, batches: Iterable[Columns]) -> list[dict[str, float]]:
        """The stats of an update on each batch. A device is waited for once, when all have been queued."""
        if self._hooks.update_fn or self._policy.device.type == "cpu":
            return [self.update(batch) for batch in batches]
        first, names, queued = self.count, [], []
        for batch in batches:
            outputs = self._started(due := self._due(), batch)
            names.append(self._stat_names[due])
            queued += [outputs["stats"].clone()] if "stats" in outputs else []
            self._counted()
        values = iter(torch.cat(queued).tolist() if queued else ())
        updates = [dict(zip(each, values, strict=False)) for each in names]
        for count, stats in enumerate(updates, start=first):
            self._check_finite(stats, count)
        return updates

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
        stats = {stat: _scalar(stat, value).item() for stat, value in {"loss": loss.value, **loss.stats}.items()}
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

    def state_dict(self) -> dict[str, Any]:
        optimizers = {name: each.state_dict() for name, each in self.optimizers.items()}
        return {"count": self.count, "optimizers": optimizers, "compiled": self._policy.compile_plan.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count = state["count"]
        self._policy.compile_plan.load_state_dict(state["compiled"])
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])

    def _update(self, due: tuple[str, ...], batch: Columns, share: Share | None = None) -> dict[str, Tensor]:
        """The whole update: what is traced and compiled."""
        outputs = self._run_phases(due, batch, self._step, share)
        self._move_continuous_targets()
        if share is not None:
            share.complete(outputs)
        return outputs

    def _started(self, due: tuple[str, ...], batch: Columns) -> Mapping[str, Tensor]:
        """The outputs of an update, which on a device may still be under way."""
        function = self._compiled.find(batch, due) if due else None
        # Adam's moments decay into denormal numbers, on which a CPU is many times slower.
        torch.set_flush_denormal(True)
        try:
            return self._eager_update(due, batch) if function is None else function(batch)
        finally:
            torch.set_flush_denormal(False)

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

    def _run_phases(
        self, due: tuple[str, ...], batch: Columns, use_gradients: Callable[..., None], share: Share | None = None
    ) -> dict[str, Any]:
        policy, hooks = self._policy, self._hooks
        policy.set_training(True)
        batch = self._prepared(batch) if share is None else share.rows_of(self._prepared(batch))
        stats: dict[str, Any] = {}
        outputs: dict[str, Tensor] = {}
        if hooks.stats_fn:
            with torch.no_grad():
                stats.update(hooks.stats_fn(policy, batch))
        for name in due:
            with torch.enable_grad():
                loss = self._loss(self._phases[name].loss_fn, batch)
            gradients = self._gradients(name, loss.value)
            if share is not None:  # before clipping, which is of the whole batch's gradient
                gradients = share.average(gradients, self.optimizers[name].parameters)
            own = {"loss": loss.value, **loss.stats, "learning_rate": self.optimizers[name].learning_rate}
            if hooks.grad_stats_fn:
                own.update(hooks.grad_stats_fn(policy, gradients))
            prefix = f"{name}/" if len(self._phases) > 1 else ""
            stats.update({prefix + stat: value for stat, value in own.items()})
            if loss.priorities is not None:
                outputs.setdefault("priority", loss.priorities.detach())
            use_gradients(name, hooks.gradients_fn(policy, gradients) if hooks.gradients_fn else gradients)
        self._stat_names[due] = list(stats)
        if stats:  # one tensor, so that they are all read in one call
            outputs["stats"] = torch.stack([_scalar(*stat, policy.device) for stat in stats.items()])
        return outputs

    def _prepared(self, batch: Columns) -> Columns:
        batch = self._policy.normalized(batch)
        if self._hooks.prepare_batch_fn:
            with torch.no_grad():
                batch.update(self._hooks.prepare_batch_fn(self._policy, batch) or {})
        return batch

    def _loss(self, loss_fn: Hook, batch: Columns) -> Loss:
        loss = loss_fn(self._policy, batch)
        loss = loss if isinstance(loss, Loss) else Loss(loss)
        if not isinstance(loss.value, Tensor) or loss.value.ndim:
            got = list(loss.value.shape) if isinstance(loss.value, Tensor) else type(loss.value).__name__
            raise TreadleError(f"{self._name}'s loss should be a scalar tensor (got {got}). Take its mean.")
        return loss

    def _gradients(self, phase: str, loss: Tensor) -> Sequence[Tensor | None]:
        parameters = self.optimizers[phase].parameters
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True) if loss.requires_grad else ()
        if all(gradient is None for gradient in gradients):
            raise TreadleError(
                f"{self._name}'s loss does not depend on the parameters of phase '{phase}', so it would train "
                "nothing. Compute it from the model's output, without detach() or NumPy."
            )
        return gradients

    def _step(self, phase: str, gradients: Sequence[Tensor | None]) -> None:
        if self._hooks.apply_gradients_fn:
            with torch.no_grad():
                self._hooks.apply_gradients_fn(self._policy, self.optimizers[phase], gradients)
        else:
            self.optimizers[phase].step(gradients)

    def _readable(self, due: tuple[str, ...], outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        if self._policy.device.type != "cpu":
            outputs = to_host(outputs)
        stats = dict(zip(self._stat_names[due], outputs["stats"].tolist(), strict=True)) if "stats" in outputs else {}
        self._check_finite(stats, self.count)
        if "priority" in outputs:
            stats["priority"] = as_array(outputs["priority"])
        return stats

    def _check_finite(self, stats: Mapping[str, float], earlier_updates: int) -> None:
        for name, value in () if math.isfinite(sum(stats.values())) else stats.items():
            if name.endswith("loss") and not math.isfinite(value):
                raise NonFiniteError(
                    f"{self._name}'s {name} is {value} at update {earlier_updates + 1}. Lower "
                    "policy.learn.learning_rate, or set policy.normalize if observations or rewards are large."
                )

    def _optimizer(self, phase: Phase) -> Optimizer | TorchOptimizer:
        parameters = [parameter for parameter in phase.parameters if parameter.requires_grad]
        rate = getattr(self._policy.coefs, phase.learning_rate)
        if phase.optimizer is None:
            learn = self._policy.cfg.learn
            return make_optimizer(parameters, rate, learn.built_in.optimizer, learn.adam_epsilon)
        return TorchOptimizer(parameters, rate, phase.optimizer)

    def _due(self) -> tuple[str, ...]:
        return tuple([name for name, phase in self._phases.items() if (self.count + 1) % phase.every == 0])

    def _move_continuous_targets(self) -> None:
        for target in self._policy.targets:
            if target.moves_every_update:
                target.move()

    def _counted(self) -> None:
        self.count += 1
        for target in self._policy.targets:
            target.count("updates", self.count - 1, self.count)


def _scalar(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    tensor = torch.full((), value, device=device) if isinstance(value, int | float) else torch.as_tensor(value)
    if tensor.ndim:
        raise TreadleError(f"The stat '{name}' should be a scalar (got {list(tensor.shape)}). Take its mean.")
    return tensor.detach().to(device, torch.float32)
