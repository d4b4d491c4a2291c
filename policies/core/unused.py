"""Refusing settings that were changed, but that this policy would never read."""

from __future__ import annotations

import json
from collections.abc import Collection
from types import FunctionType
from typing import TYPE_CHECKING, Any

from engine.compiler.user_code import is_users, names_in
from engine.config.types import Settings
from engine.errors import ConfigError
from policies.core.hooks import Hooks
from policies.execution.optimizers import Optimizer
from policies.execution.settings import OptimizerSettings
from policies.extensible import declarers, is_own_key

if TYPE_CHECKING:
    from policies.core.built import BuiltPolicy

# What shapes a built-in network.
LAYER_KEYS = ("model.encoder", "model.hidden_sizes", "model.activation", "model.norm", "model.init")
MEMORY_KEYS = ("model.memory", "model.memory_size")
NETWORK_KEYS = (*LAYER_KEYS, *MEMORY_KEYS, "model.critic_hidden_sizes", "model.initial_std", "model.share_encoder")


def refuse_unused(policy: BuiltPolicy, keys: Collection[str], because: str) -> None:
    """Raise a ConfigError if any of these keys under `policy` is not at its default.

    `because` follows the policy's name in the message, as in "has no target network".
    """
    if changed := _changed(policy.cfg, keys):
        names = " and ".join(f"policy.{key}" for key in changed)
        defaults = " and ".join(f"policy.{key}={_as_yaml(default)}" for key, default in changed.items())
        raise ConfigError(f"{names} would have no effect: {type(policy).__name__} {because}. Set {defaults}.")


def check_learning_settings(policy: BuiltPolicy) -> None:
    """For a policy that is fully built."""
    _name_own_keys(policy)
    if not policy.targets:
        target_keys = ["learn.target_period", "learn.target_period_unit", "learn.target_tau"]
        refuse_unused(policy, target_keys, "has no target network")
    if not policy.needs_order:
        refuse_unused(policy, ["learn.sequence_length"], "has no memory (policy.model.memory)")
    if not any(isinstance(optimizer, Optimizer) for optimizer in policy.optimizers.values()):
        keys = ["learn.adam_epsilon", *(f"learn.optimizer.{name}" for name in OptimizerSettings.model_fields)]
        refuse_unused(policy, keys, "does not use Treadle's Adam, or another of its optimisers")
    if policy.hooks.gradients_fn is None or not policy.optimizers:
        refuse_unused(policy, ["learn.grad_clip"], "clips no gradients")


def hooks_read(hooks: Hooks, name: str) -> bool:
    """Whether a hook that a user wrote mentions this name."""
    functions = [getattr(hook, "func", hook) for hook in vars(hooks).values()]
    own = [each for each in functions if isinstance(each, FunctionType) and is_users(each.__module__)]
    return any(name in names_in(each.__code__) for each in own)


def _name_own_keys(policy: BuiltPolicy) -> None:
    """A misspelt default looks just the same, and would otherwise pass in silence."""
    for path, group in {"": policy.cfg, "model.": policy.cfg.model, "learn.": policy.cfg.learn}.items():
        for name in declarers(type(group)):
            if is_own_key(group, name):
                policy.compile_plan.warn(
                    f"gives policy.{path}{name} a value that Treadle's setting of that name cannot have, so only its "
                    "own hooks read it. If that is meant, give the key another name to end this warning"
                )


def _changed(cfg: Settings, keys: Collection[str]) -> dict[str, Any]:
    """The default of each key that this algorithm has, and that is set to something else."""
    pairs = {key: _value_and_default(cfg, key) for key in keys}
    return {key: default for key, (value, default) in pairs.items() if value != default}


def _value_and_default(cfg: Settings, key: str) -> tuple[Any, Any]:
    value: Any = cfg
    default = None
    for name in key.split("."):
        field = getattr(type(value), "model_fields", {}).get(name)
        if field is None or is_own_key(value, name):
            return None, None
        value, default = getattr(value, name), getattr(default, name, field.default)
    return value, default


def _as_yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=dict)
