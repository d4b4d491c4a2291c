"""Refusing settings that were changed, but that this policy would never read."""

import json
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from engine.errors import ConfigError
from policies.execution.optimizers import Adam

# What shapes a built-in network.
NETWORK_KEYS = (
    "model.encoder",
    "model.hidden_sizes",
    "model.activation",
    "model.memory",
    "model.memory_size",
    "model.initial_std",
    "dueling",
    "distributional",
    "noisy",
)


def refuse_changed(policy: Any, keys: Collection[str], because: str) -> None:
    """Raise an error that names those of these keys under `policy` that are not at their defaults."""
    if changed := _changed(policy.cfg, keys):
        names = " and ".join(f"policy.{key}" for key in changed)
        defaults = " and ".join(f"policy.{key}={_as_yaml(default)}" for key, default in changed.items())
        raise ConfigError(f"{names} would have no effect: {type(policy).__name__} {because}. Set {defaults}.")


@contextmanager
def must_read(policy: Any, keys: Collection[str], because: str) -> Iterator[None]:
    """Refuse those of these keys that were changed, unless the code inside reads them."""
    unread = set(_changed(policy.cfg, keys))
    with ExitStack() as watching:
        for path in {key.rpartition(".")[0] for key in unread}:
            watching.enter_context(_watched(_group(policy.cfg, path), path, unread))
        yield
    refuse_changed(policy, sorted(unread), because)


def check_learning_settings(policy: Any) -> None:
    """For a policy that is fully built."""
    if not policy.targets:
        target_keys = ["learn.target_period", "learn.target_period_unit", "learn.target_tau"]
        refuse_changed(policy, target_keys, "has no target network")
    if not policy.needs_order:
        refuse_changed(policy, ["learn.sequence_length"], "has no memory (policy.model.memory)")
    if not any(isinstance(optimizer, Adam) for optimizer in policy.optimizers.values()):
        refuse_changed(policy, ["learn.adam_epsilon"], "does not use Treadle's Adam")
    if policy.hooks.gradients_fn is None or not policy.optimizers:
        refuse_changed(policy, ["learn.grad_clip"], "clips no gradients")


def _changed(cfg: Any, keys: Collection[str]) -> dict[str, Any]:
    """The default of each key that this algorithm has, and that is set to something else."""
    defaults = {}
    for key in keys:
        path, _, name = key.rpartition(".")
        group = _group(cfg, path)
        field = type(group).model_fields.get(name)
        if field is not None and getattr(group, name) != field.default:
            defaults[key] = field.default
    return defaults


def _group(cfg: Any, path: str) -> Any:
    return getattr(cfg, path) if path else cfg


@contextmanager
def _watched(group: Any, path: str, unread: set[str]) -> Iterator[None]:
    """Take each of the group's keys out of `unread` as it is read. `dict(group)` and the like read them all."""
    kind, prefix = type(group), f"{path}." if path else ""

    def read(self: Any, name: str) -> Any:
        unread.difference_update(prefix + each for each in (kind.model_fields if name == "__dict__" else [name]))
        return object.__getattribute__(self, name)

    object.__setattr__(group, "__class__", type(kind.__name__, (kind,), {"__getattribute__": read}))
    try:
        yield
    finally:
        object.__setattr__(group, "__class__", kind)


def _as_yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
