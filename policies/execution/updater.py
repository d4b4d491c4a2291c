"""One update (losses, gradients, clipping, optimisers), written once for every learner, and run eagerly or compiled."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from engine.data.batch import as_array
from engine.data.columns import Columns
from engine.data.transfers import to_device, to_host
from engine.errors import NonFiniteError, TreadleError
from policies.core.hooks import Hook, Hooks, Loss, Phase
from policies.execution.compile_plan import UPDATE, CompilePlan
from policies.execution.compiled import compiled
from policies.execution.data_parallel import Share
from policies.execution.optimizers import Optimizer, TorchOptimizer, gradients_of

STEADY_UPDATES = 100  # in a row on one row count, after which it is compiled too
_REQUIRES_GRAD = attrgetter("requires_grad")


class Updater:
    """Runs `phases` on batches. Their losses and the `hooks` get the `owner` first.

    Args:
        advice: What to do about a loss that is not finite.
        rows, patience: As for `compiled`.
    """

    def __init__(
        self,
        owner: object,
        phases: Sequence[Phase],
        optimizer_of: Callable[[Phase], Optimizer | TorchOptimizer],
        plan: CompilePlan,
        *,
        advice: str,
        rows: int | None = None,
        patience: int | None = None,
        hooks: Hooks | None = None,
    ) -> None:
        self.count = 0
        self._owner, self._hooks, self._plan, self._name, self._advice = (
            owner,
            hooks or Hooks(),
            plan,
            plan.name,
            advice,
        )
        self._phases = {phase.name: replace(phase, parameters=list(phase.parameters)) for phase in phases}
        self.optimizers = {name: optimizer_of(phase) for name, phase in self._phases.items()}
        self._parameters = [parameter for phase in self._phases.values() for parameter in phase.parameters]
        self._thawed_at_first = [*map(_REQUIRES_GRAD, self._parameters)]
        trained = {id(parameter) for optimizer in self.optimizers.values() for parameter in optimizer.parameters}
        self._left_out = [parameter for parameter in self._parameters if id(parameter) not in trained]
        self._stat_names: dict[tuple[str, ...], list[str]] = {}
        names, patience = self._stat_names.__getitem__, patience or STEADY_UPDATES
        self._compiled = compiled(self._update, plan, UPDATE, rows=rows, patience=patience, stat_names=names)

    def update(self, batch: Columns) -> dict[str, Any]:
        due = self._due()
        stats = self._readable(due, self._started(due, batch))
        self._counted()
        return stats

    def update_in_turn(self, batches: Iterable[Columns]) -> list[dict[str, float]]:
        """The stats of an update on each batch. A device is waited for once, when all have been queued."""
        if self._plan.device.type == "cpu":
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

    def state_dict(self) -> dict[str, Any]:
        optimizers = {name: each.state_dict() for name, each in self.optimizers.items()}
        return {"count": self.count, "optimizers": optimizers, "compiled": self._plan.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count = state["count"]
        self._plan.load_state_dict(state["compiled"])
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])

    def _update(self, due: tuple[str, ...], batch: Columns) -> dict[str, Tensor]:
        """The whole update: what is traced and compiled."""
        return self._run_phases(due, batch, self._step)

    def _started(self, due: tuple[str, ...], batch: Columns) -> Mapping[str, Tensor]:
        """The outputs of an update, which on a device may still be under way."""
        if self._left_out and any(map(_REQUIRES_GRAD, self._left_out)):
            self._plan.warn(
                "cannot train weights that were frozen when its optimiser was made. Freeze them only after that"
            )
        thawed = [*map(_REQUIRES_GRAD, self._parameters)]
        variant = () if thawed == self._thawed_at_first else tuple(thawed)
        function = self._compiled.find(batch, due, variant=variant) if due else None
        # Adam's moments decay into denormal numbers, on which a CPU is many times slower.
        torch.set_flush_denormal(True)
        try:
            return self._eager_update(due, batch) if function is None else function(batch)
        finally:
            torch.set_flush_denormal(False)

    def _eager_update(self, due: tuple[str, ...], batch: Columns) -> dict[str, Tensor]:
        return self._update(due, to_device(batch, self._plan.device))

    def _run_phases(
        self, due: tuple[str, ...], batch: Columns, use_gradients: Callable[..., None], share: Share | None = None
    ) -> dict[str, Any]:
        owner, hooks = self._owner, self._hooks
        batch = self._inputs(batch) if share is None else share.rows_of(self._inputs(batch))
        stats: dict[str, Any] = {}
        outputs: dict[str, Tensor] = {}
        if hooks.stats_fn:
            with torch.no_grad():
                stats.update(hooks.stats_fn(owner, batch))
        for name in due:
            with torch.enable_grad():
                loss = self._loss(self._phases[name].loss_fn, batch)
            gradients = self._gradients(name, loss.value)
            if share is not None:  # before clipping, which is of the whole batch's gradient
                gradients = share.average(gradients, self.optimizers[name].parameters)
            own = {"loss": loss.value, **loss.stats, "learning_rate": self.optimizers[name].learning_rate}
            if hooks.grad_stats_fn:
                own.update(hooks.grad_stats_fn(owner, gradients))
            prefix = f"{name}/" if len(self._phases) > 1 else ""
            stats.update({prefix + stat: value for stat, value in own.items()})
            if loss.priorities is not None:
                outputs.setdefault("priority", loss.priorities.detach())
            use_gradients(name, hooks.gradients_fn(owner, gradients) if hooks.gradients_fn else gradients)
        self._stat_names[due] = list(stats)
        if stats:  # one tensor, so that they are all read in one call
            outputs["stats"] = torch.stack([scalar(*stat, self._plan.device) for stat in stats.items()])
        return outputs

    def _inputs(self, batch: Columns) -> Columns:
        """What the losses get."""
        return batch

    def _loss(self, loss_fn: Hook, batch: Columns) -> Loss:
        loss = loss_fn(self._owner, batch)
        loss = loss if isinstance(loss, Loss) else Loss(loss)
        if not isinstance(loss.value, Tensor) or loss.value.ndim:
            got = list(loss.value.shape) if isinstance(loss.value, Tensor) else type(loss.value).__name__
            raise TreadleError(f"{self._name}'s loss should be a scalar tensor (got {got}). Take its mean.")
        return loss

    def _gradients(self, phase: str, loss: Tensor) -> Sequence[Tensor | None]:
        parameters = self.optimizers[phase].parameters
        can_train = loss.requires_grad and any(map(_REQUIRES_GRAD, parameters))
        gradients = gradients_of(loss, parameters) if can_train else []
        if all(gradient is None for gradient in gradients):
            raise TreadleError(
                f"{self._name}'s loss does not depend on the parameters of phase '{phase}', so it would train "
                "nothing. Compute it from the model's output, without detach() or NumPy, and leave some unfrozen."
            )
        return gradients

    def _step(self, phase: str, gradients: Sequence[Tensor | None]) -> None:
        if self._hooks.apply_gradients_fn:
            with torch.no_grad():
                self._hooks.apply_gradients_fn(self._owner, self.optimizers[phase], gradients)
        else:
            self.optimizers[phase].step(gradients)

    def _readable(self, due: tuple[str, ...], outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        if self._plan.device.type != "cpu":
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
                    f"{self._name}'s {name} is {value} at update {earlier_updates + 1}. {self._advice}"
                )

    def _due(self) -> tuple[str, ...]:
        return tuple([name for name, phase in self._phases.items() if (self.count + 1) % phase.every == 0])

    def _counted(self) -> None:
        self.count += 1


def scalar(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    tensor = torch.full((), value, device=device) if isinstance(value, int | float) else torch.as_tensor(value)
    if tensor.ndim:
        raise TreadleError(f"The stat '{name}' should be a scalar (got {list(tensor.shape)}). Take its mean.")
    return tensor.detach().to(device, torch.float32)
