"""The stage that measures a policy now and then, and says at the end of the run what looks wrong."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

from engine.checkpoint.run_folder import METRICS_FILE
from engine.config.schema import setting
from engine.errors import ConfigError, NonFiniteError
from engine.notices import log
from engine.replay.buffer import ReplayBuffer
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.pipeline import Pipeline
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from middleware.monitor.diagnostics.cadence import Cadence
from middleware.monitor.diagnostics.figures import figures_of
from middleware.monitor.diagnostics.findings import Row, Run, findings_in
from middleware.monitor.diagnostics.recent import in_context, in_replay, trained_rows
from policies.core.built import BuiltPolicy
from policies.core.contract import Policy
from policies.core.group import PolicyGroup
from policies.core.normalizer import shares_trunk
from policies.networks.bounded import action_size


class Diagnostics:
    may_start_fresh = True

    def __init__(self, cfg: Mapping[str, object], policy: Policy) -> None:
        self.findings: dict[str, str] = {}
        self._cfg, self._policy, self._is_on = cfg, policy, setting(cfg, "log.diagnostics", True)
        self._cadence = Cadence(has_cheap_steps=setting(cfg, "env.type", None) == "tensor")
        self._replay: ReplayBuffer | None = None
        self._has_finished = False

    def on_start(self, ctx: Context) -> None:
        self._replay = next((replay(ctx) for replay in task.pipeline.listeners("pushed_replay", self)), None)
        if self._is_on and task.run_dir is not None:
            task.defer(self.report, task.run_dir)  # which comes after the last row, and also after an error

    def __call__(self, ctx: Context) -> None:
        if not (self._is_on and self._cadence.is_due(ctx.env_step, ctx.train_iter)):
            return
        if ctx.train_output is None and not (ctx.gradients and ctx.train_iter):
            return
        self._cadence.note(ctx.env_step, ctx.train_iter)
        self.measure(ctx)

    def measure(self, ctx: Context) -> None:
        try:
            recent = in_context(ctx) if self._replay is None else in_replay(self._replay)
            figures = {} if recent is None else figures_of(self._policy, recent, trained_rows(ctx))
        except Exception:  # a user's stages may give batches of any form, and a run must not end for that
            log.debug("The diagnostics cannot read this batch.", exc_info=True)
            return
        for name, figure in figures.items():
            ctx.log(f"diagnostics/{name}", figure)

    def on_finish(self, ctx: Context) -> None:
        self._has_finished = True

    def state_dict(self) -> dict[str, int]:
        return self._cadence.state_dict()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._cadence.load_state_dict(state)

    def report(self, folder: Path) -> None:
        died = isinstance(sys.exception(), NonFiniteError)
        if not (self._has_finished or died):
            return
        try:
            self.findings = findings_in(self._run(_logged_rows(folder), died))
        except (OSError, ValueError, TypeError, OverflowError):  # there is no metrics_logger, or its file is damaged
            log.debug("The diagnostics cannot read the run's metrics.", exc_info=True)
        for message in self.findings.values():
            log.warning(message)

    def _run(self, rows: list[Row], died: bool) -> Run:
        policy = self._policy
        settings = policy.cfg.model_dump() if isinstance(policy.cfg, BaseModel) else setting(self._cfg, "policy", {})
        return Run(
            rows,
            settings,
            name=policy.seat.name if policy.seat else None,
            action_size=action_size(policy.action_space) if isinstance(policy, BuiltPolicy) else 1,
            shares_trunk=isinstance(policy, BuiltPolicy) and shares_trunk(policy.model, policy.recurrent),
            scales_rewards=policy.normalizer is not None and policy.normalizer.scales_rewards,
            has_target=isinstance(policy, BuiltPolicy) and bool(policy.targets),
            collects=policy.trains_on != "dataset",
            starts_trained=setting(self._cfg, "run.init_from", None) is not None,
            died=died,
        )


def _logged_rows(folder: Path) -> list[Row]:
    return json.loads(b"[%s]" % b",".join((folder / METRICS_FILE).read_bytes().splitlines()))


def findings_of(pipeline: Pipeline) -> dict[str, str]:
    """Those of every policy, once the task has closed."""
    stages = [slot.middleware for _, slot in pipeline.walk() if isinstance(slot.middleware, Diagnostics)]
    return {name: message for each in stages for name, message in each.findings.items()}


@stage(roles=[Role.LEARNER])
def diagnostics_logger(cfg: Mapping[str, object], policy: Policy) -> Middleware:
    """Log `diagnostics/...` now and then, and at the end warn of what looks wrong in the rows of `metrics_logger`.

    It goes after the trainer or its loop, and changes nothing that is learned. Once the task has closed, its
    `findings` holds the warnings by name.
    """
    if isinstance(policy, PolicyGroup):
        raise ConfigError("diagnostics_logger takes one policy. Put it in for_policy(policies, name, ...).")
    return Diagnostics(cfg, policy) if task.router.node_id == 0 else task.void()
