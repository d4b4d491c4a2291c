"""The loop that holds the ratio of updates to environment steps."""

import math
from collections.abc import Mapping
from typing import Any

from engine.config.schema import setting
from engine.runner import rules
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.marks import Mark
from engine.runner.pipeline import Pipeline
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.wiring import Wiring
from middleware import flow
from middleware.monitor.untrained import HoldsTrainingBack


class _UpdateLoop(HoldsTrainingBack):
    def __init__(self, cfg: Mapping[str, Any], stages: tuple[Middleware, ...]) -> None:
        self.pipeline = Pipeline(stages)
        self._ratio = setting(cfg, "policy.learn.updates_per_step")
        self._warmup = setting(cfg, "policy.learn.warmup_steps", 0)
        self._env_step = 0
        self._owed = 0.0

    def __call__(self, ctx: Context) -> None:
        if ctx.env_step > self._warmup:
            self._owed += (ctx.env_step - self._env_step) * self._ratio
        self._env_step = ctx.env_step
        rounds = math.floor(self._owed + 1e-9)  # ten steps at 0.1 are one update, whatever the rounding
        self._owed -= rounds
        if not rounds:
            self.pipeline.notify("on_skipped", ctx)
        for _ in range(rounds):
            ctx.train_data = ctx.train_output = None
            self.pipeline(ctx)

    def on_finish(self, ctx: Context) -> None:
        if ctx.env_step <= self._warmup:
            self.warn_untrained(f"the run ended within policy.learn.warmup_steps ({self._warmup}).")

    def state_dict(self) -> dict[str, Any]:
        return {"env_step": self._env_step, "owed": self._owed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._env_step, self._owed = state["env_step"], state["owed"]


def _wire_loop(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    if not arguments["stages"]:
        wiring.refuse("has no stages to repeat", "Pass it a sampler and a trainer.")
    outside = wiring.fields.pop("train_data", None)
    if outside is not None and not outside.used:
        wiring.refuse(
            f"clears ctx.train_data for each update, so the batch from {outside.writer} would be lost",
            "Move the sampler and the stages after it into the loop.",
            misplaced=outside.writer,
        )
    loop, noted = wiring.slot, set(wiring.notes)
    inner = loop.inner or Pipeline(arguments["stages"])  # a void loop has none, but every process checks it all
    wiring.visit(inner)
    wiring.slot = loop
    repeated = [slot.name for slot in inner.slots if not flow.TIME_AXIS.keys().isdisjoint(slot.writes)]
    repeated += [wiring.notes[note] for note in wiring.notes.keys() - noted if note.startswith(Mark.STORED)]
    if repeated:
        problem = f"would repeat {repeated[0]}, which must run once an iteration"
        wiring.refuse(problem, "Move it out of the loop.", misplaced=repeated[0])
    if rules.AWAITS_ERRORS not in noted:
        wiring.notes.pop(rules.AWAITS_ERRORS, None)
    if "train_data" in wiring.fields:
        wiring.fields["train_data"].marks[rules.LOOPED] = loop.name


@stage(roles=[Role.LEARNER], requires=Mark.COLLECTED, wire=_wire_loop)
def update_loop(cfg: Mapping[str, Any], *stages: Middleware) -> Middleware:
    """Run `stages` `policy.learn.updates_per_step` times for each new step, once past `policy.learn.warmup_steps`."""
    return _UpdateLoop(cfg, stages)
