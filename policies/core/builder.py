"""`build_policy`: a policy class from a few functions."""

from collections.abc import Mapping
from typing import Any, Unpack, overload

from engine.errors import ConfigError
from policies.core.built import Arguments, BuiltPolicy, S
from policies.core.contract import Recipe, Stages
from policies.core.settings import BY_DATA, PolicySettings, TrainsOn


@overload
def build_policy(
    name: str, *, settings: type[S], **arguments: Unpack[Arguments[BuiltPolicy[S]]]
) -> type[BuiltPolicy[S]]: ...


@overload
def build_policy(
    name: str, *, settings: None = None, **arguments: Unpack[Arguments[BuiltPolicy]]
) -> type[BuiltPolicy]: ...


def build_policy(
    name: str,
    *,
    trains_on: TrainsOn | None = None,
    settings: type[PolicySettings] | None = None,
    defaults: Mapping[str, Any] | None = None,
    batch_multiple: int = 1,
    tolerates_lag: bool = False,
    needs_order: bool = False,
    recipe: Recipe | None = None,
    stages: Stages | None = None,
    compile: bool | None = None,
    **hooks: Any,
) -> type[BuiltPolicy]:
    """Make a policy class. A `loss_fn(policy, batch)` is enough; the manual lists the other hooks.

    Args:
        name: The class's name, used in messages and checkpoints.
        trains_on: "fragments" (the default), "episodes" if it needs them whole, "replay", or "dataset".
        settings: The class that checks `cfg.policy`; by default the usual one for `trains_on`.
        defaults: Changed or new settings. Each number under `learn` is a tensor in `policy.coefs`.
        batch_multiple: A batch's row count must be a multiple of this.
        tolerates_lag: Collectors may run ahead of the learner. With replay they always may.
        needs_order: The loss runs along time, so minibatches keep rows in order. A recurrent model implies it.
        recipe: The pipeline that trains it, by name or as a function; by default the usual one for `trains_on`.
        stages: Stages that it adds to that pipeline, in the form of a config's `stages`.
        compile: By default the hooks are compiled if they can be, and otherwise run eagerly. False keeps them eager.
            With True, hooks that cannot be compiled stop a run that has `run.compile=true`.
    """
    if trains_on not in (None, *BY_DATA):
        raise ConfigError(f"{name}: trains_on should be one of {', '.join(BY_DATA)} (got {trains_on!r}).")
    settings = settings or BY_DATA[trains_on or "fragments"]
    return BuiltPolicy.with_updates(
        name,
        trains_on=trains_on or settings.trains_on,
        settings=settings,
        defaults=defaults,
        batch_multiple=batch_multiple,
        tolerates_lag=tolerates_lag,
        needs_order=needs_order,
        recipe=recipe,
        stages=stages,
        compile=compile,
        **hooks,
    )
