"""Refusing settings that were changed, but that this policy would never read."""

import json
from collections.abc import Collection
from functools import reduce
from typing import Any

from engine.errors import ConfigError
from policies.execution.optimizers import Optimizer
from policies.execution.settings import OptimizerSettings

# What shapes a built-in network.
LAYER_KEYS = ("model.encoder", "model.hidden_sizes", "model.activation", "model.norm", "model.init")
MEMORY_KEYS = ("model.memory", "model.memory_size")
_HEAD_KEYS = ("model.critic_hidden_sizes", "model.initial_std", "dueling", "distributional", "noisy")
NETWORK_KEYS = (*LAYER_KEYS, *MEMORY_KEYS, *_HEAD_KEYS)


def refuse_changed(policy: Any, keys: Collection[str], because: str) -> None:
    """Raise an error that names those of these keys under `policy` that are not at their defaults."""
    if changed := _changed(policy.cfg, keys):
        names = " and ".join(f"policy.{key}" for key in changed)
        defaults = " and ".join(f"policy.{key}={_as_yaml(default)}" for key, default in changed.items())
        raise ConfigError(f"{names} would have no effect: {type(policy).__name__} {because}. Set {defaults}.")


def check_learning_settings(policy: Any) -> None:
    """For a policy that is fully built."""
    if not policy.targets:
        target_keys = ["learn.target_period", "learn.target_period_unit", "learn.target_tau"]
        refuse_changed(policy, target_keys, "has no target network")
    if not policy.needs_order:
        refuse_changed(policy, ["learn.sequence_length"], "has no memory (policy.model.memory)")
    if not any(isinstance(optimizer, Optimizer) for optimizer in policy.optimizers.values()):
        keys = ["learn.adam_epsilon", *(f"learn.optimizer.{name}" for name in OptimizerSettings.model_fields)]
        refuse_changed(policy, keys, "does not use Treadle's Adam, or another of its optimisers")
    if policy.hooks.gradients_fn is None or not policy.optimizers:
        refuse_changed(policy, ["learn.grad_clip"], "clips no gradients")


def _changed(cfg: Any, keys: Collection[str]) -> dict[str, Any]:
    """The default of each key that this algorithm has, and that is set to something else."""
    defaults = {}
    for key in keys:
        *path, name = key.split(".")
        group = reduce(lambda outer, inner: getattr(outer, inner, None), path, cfg)
        field = getattr(type(group), "model_fields", {}).get(name)
        if field is not None and getattr(group, name) != field.default:
            defaults[key] = field.default
    return defaults


def _as_yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=dict)
