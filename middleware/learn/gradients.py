"""A3C's two halves (Mnih 2016): collectors compute gradients, and one optimiser applies them as they come.

On one machine the model and optimiser are in shared memory, and each collector steps them itself, without waiting.
Across machines, and in lockstep, the gradients go to the learner.
"""

from collections.abc import Mapping
from typing import Any

from engine.distributed.peer import Peer
from engine.errors import WiringError
from engine.runner.context import Context
from engine.runner.coordinator import Shared
from engine.runner.declaration import Middleware
from engine.runner.marks import FRESH_DATA, Mark
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from engine.runner.wiring import Wiring
from middleware.learn.learners import postprocessed, unfit_to_postprocess
from middleware.learn.normalizing import needs_normalizer_updater
from policies.core.contract import Policy
from policies.execution.hogwild import SharedModel


def _channel(policy: Policy) -> str:
    return "shared-model" if policy.seat is None else f"shared-model-{policy.seat.name}"


class _GradientWorker:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._shared: SharedModel | None = None

    def on_start(self, ctx: Context) -> None:
        if not task.has_role(Role.LEARNER):
            task.coordinator.shared[_channel(self._policy)] = Shared(lambda: None, self._attach, ())

    def __call__(self, ctx: Context) -> None:
        if (batch := postprocessed(ctx, self._policy)) is None:
            return
        self._policy.advance(ctx.env_step)
        gradients, stats = self._policy.compute_gradients(batch)
        stats.pop("priority", None)
        for name, value in stats.items():
            ctx.log(f"train/{name}", value)
        if self._shared is not None:
            self._shared.apply(gradients)
            self._shared.pull()
            gradients = {}
        ctx.gradients = [{"gradients": gradients, "stats": stats}]

    def _attach(self, offset: int) -> None:
        assert isinstance(task.coordinator, Peer)
        assert task.coordinator.shared_memory is not None
        self._shared = self._shared or SharedModel(self._policy, task.coordinator.shared_memory, offset)
        self._shared.pull()


class _GradientApplier:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._shared: SharedModel | None = None

    def on_start(self, ctx: Context) -> None:
        coordinator, policy = task.coordinator, self._policy
        if (
            not isinstance(coordinator, Peer)
            or coordinator.shared_memory is None
            or coordinator.run.lockstep
            or not coordinator.run.collectors
        ):
            return
        if not (policy.tolerates_lag and SharedModel.can_hold(policy)):
            return
        shared = self._shared = SharedModel(policy, coordinator.shared_memory)
        task.defer(shared.release)
        for name, each in coordinator.shared.items():
            if each.get == policy.get_weights:  # collectors need no copy with their commands
                coordinator.shared[name] = each._replace(roles=[Role.EVALUATOR])
        coordinator.shared[_channel(policy)] = Shared(lambda: shared.offset, lambda offset: None, [Role.COLLECTOR])

    def __call__(self, ctx: Context) -> None:
        for update in ctx.gradients or ():
            self._policy.advance(ctx.env_step)
            self._policy.apply_gradients(update["gradients"])  # with none left to apply, it still counts the update
            self._policy.end_training_pass(update["stats"])
            ctx.train_iter += 1
            ctx.train_output = update["stats"]
        self.on_save(ctx)

    def on_save(self, ctx: Context) -> None:
        """The collectors have gone on stepping the shared model."""
        if self._shared is not None:
            self._shared.pull()


def _wire_worker(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    policy = arguments["policy"]
    if policy.trains_on == "replay":
        wiring.refuse(f"has only fresh data, but {type(policy).__name__} needs replay", "Use trainer.")
    if (epochs := getattr(getattr(getattr(policy, "cfg", None), "learn", None), "epochs", 1)) > 1:
        wiring.refuse(
            f"takes one gradient from each rollout, so policy.learn.epochs={epochs} would have no effect",
            "Set it to 1, or use postprocessor and trainer.",
        )
    needs_normalizer_updater(wiring, policy)

    def is_applied() -> None:
        if not wiring.fields["gradients"].readers:
            wiring.refuse("writes ctx.gradients, which nothing applies", "Put gradient_applier(policy) after it.")

    wiring.at_end(is_applied)


@stage(
    roles=[Role.COLLECTOR],
    reads=[FRESH_DATA],
    writes=["gradients"],
    forbids=unfit_to_postprocess,
    adds=Mark.POSTPROCESSED,
    wire=_wire_worker,
)
def gradient_worker(policy: Policy) -> Middleware:
    """Postprocess the fresh data where it was collected, and put its gradients in the list `ctx.gradients`."""
    return _GradientWorker(policy)


@stage(roles=[Role.LEARNER], reads=["gradients"], writes=["train_output"], adds=Mark.TRAINED_ON)
def gradient_applier(policy: Policy) -> Middleware:
    """Make an update from each of `ctx.gradients`."""
    if task.settings.run.learners > 1:
        name = "gradient_applier"
        raise WiringError(f"{name} computes nothing that several learners could share. Set run.learners=1.", name)
    return _GradientApplier(policy)
