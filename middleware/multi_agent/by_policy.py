"""Running single-agent stages on one policy's share of a multi-agent run's data."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from engine.data.batch import make_batch, to_arrays
from engine.errors import ConfigError, did_you_mean
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.marks import Mark
from engine.runner.pipeline import Pipeline, Slot
from engine.runner.stage import stage
from engine.runner.wiring import Wiring
from middleware.monitor.untrained import HoldsTrainingBack
from policies.core.agent_assignment import OtherAgents
from policies.core.group import PolicyGroup

_SPLIT = ("trajectories", "gradients")  # outside the stage these hold a value for each policy
_LOCAL = ("episodes", "train_data", "train_output", "other_agents")  # and these nothing


class _ForPolicy:
    def __init__(self, policies: PolicyGroup, name: str, stages: tuple[Middleware, ...]) -> None:
        self.pipeline = Pipeline(stages)
        self._gives_gradients = False
        self._seats, self.part = policies.seats, name
        for _, slot in self.pipeline.walk():
            if isinstance(slot.middleware, HoldsTrainingBack):
                slot.middleware.policy_name = name

    def on_wired(self, slot: Slot) -> None:
        self._gives_gradients = "gradients" in slot.writes

    def __call__(self, ctx: Context) -> None:
        name, metrics = self.part, ctx.metrics
        outside = {field: getattr(ctx, field) for field in (*_SPLIT, *_LOCAL)}
        vars(ctx).update(dict.fromkeys(outside), _metrics={})
        if outside["trajectories"] is not None:
            fragments = to_arrays(outside["trajectories"])
            ctx.trajectories = make_batch(fragments[name])
            ctx.other_agents = partial(OtherAgents, fragments, self._seats, self._seats[name])
        ctx.gradients = (outside["gradients"] or {}).get(name)
        try:
            self.pipeline(ctx)
        finally:
            if self._gives_gradients:
                outside["gradients"] = {**(outside["gradients"] or {}), name: ctx.gradients or []}
            for key, values in ctx.metrics.items():
                metrics.setdefault(f"{key}/{name}", []).extend(values)
            vars(ctx).update(outside, _metrics=metrics)


def _wire(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    slot, name = wiring.slot, arguments["name"]
    slot.name = f"for_policy({name})"
    fresh = wiring.fields.get("trajectories")
    if not wiring.after_undeclared and (fresh is None or Mark.BY_POLICY not in fresh.marks):
        wiring.refuse("gets no data by policy", "Put StepCollector(cfg, policies, envs) before it.")
    inner = wiring.part(name)
    shares = {}
    for field, known in wiring.fields.items():
        marks = {mark: by for mark, by in known.marks.items() if mark != Mark.BY_POLICY}
        if field in _SPLIT:
            inner.fields[field] = shares[field] = replace(known, marks=marks, used=False, readers=set())
        elif field not in _LOCAL:
            inner.fields[field] = known
    assert slot.inner is not None
    inner.visit(slot.inner)
    for field, share in shares.items():
        wiring.fields[field].used |= share.used
        wiring.fields[field].readers |= share.readers
        slot.reads += [field] * share.used
    for field in dict.fromkeys(field for _, each in slot.inner.walk() for field in each.writes):
        if field == "gradients":
            wiring.fields.setdefault(field, replace(inner.fields[field], readers=set()))
            slot.writes.append(field)
        elif field not in (*_SPLIT, *_LOCAL):
            wiring.fields[field] = inner.fields[field]
    wiring.after_undeclared |= inner.after_undeclared


@stage(wire=_wire)
def for_policy(policies: PolicyGroup, name: str, *stages: Middleware) -> Middleware:
    """Run `stages` as in a single-agent run, on the [T, envs * its agents] fragment of the policy with this name.

    What they log has `/NAME` added. What they make of the fragment stays inside, but for `ctx.gradients`.
    """
    if name not in policies:
        raise ConfigError(f"for_policy: no policy is named '{name}'.{did_you_mean(name, policies)}")
    return _ForPolicy(policies, name, stages)
