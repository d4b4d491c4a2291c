"""Which parts of a policy are compiled: that depends on its run's work, and on whose code they hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from policies.core.hooks import TRACED_IN_ACTING, TRACED_IN_UPDATE
from policies.execution.compile_plan import CompilePlan, work_of

if TYPE_CHECKING:
    from policies.core.built import BuiltPolicy

_NETWORKS = frozenset({"model", "encoder"})  # user's code that is no hook


def plan_for(policy: BuiltPolicy, consent: Mapping[str, bool | None]) -> CompilePlan:
    """`consent` has the `compile` that each replaced hook, and a user's "model" or "encoder", was given with."""
    runtime, steps = policy.runtime, policy.runtime.env_steps
    updates = steps * policy.cfg.updates_per_step(runtime.num_envs)
    rows = (usual_rows(policy) or 1) * max(policy.sequence_steps, 1)
    refused = {name for name, given in consent.items() if given is False}
    plan = CompilePlan(
        type(policy).__name__,
        runtime,
        policy.device,
        work=work_of(updates, rows, policy.model),
        acting_calls=steps / runtime.num_envs / max(runtime.collectors, 1),
        on_trial=None in consent.values(),
        acting_refused=not refused.isdisjoint(TRACED_IN_ACTING | _NETWORKS),
    )
    if names := sorted(refused & (TRACED_IN_UPDATE | _NETWORKS)):
        plan.stay_eager(f"compile is false for your own {' and '.join(names)}")
    plan.settle()
    return plan


def usual_rows(policy: BuiltPolicy) -> int | None:
    """How many rows most updates will have, if the settings tell."""
    size = policy.cfg.learn.batch_size
    steps = getattr(getattr(policy.cfg, "collect", None), "steps_per_env", None)
    if size is not None or policy.trains_on != "fragments" or not steps:
        return size
    return steps * policy.runtime.num_envs
