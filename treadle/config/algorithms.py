"""From `policy.type` to a policy class and its settings."""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import policies
from engine.config import imports
from engine.config.parts import Kind
from engine.config.schema import setting
from engine.errors import ConfigError
from engine.notices import log
from policies.algorithms import BUILT_IN, POLICY_NAMES
from policies.core.settings import PolicySettings, TrainsOn

if TYPE_CHECKING:
    from gymnasium import Space

    from policies.core.built import BuiltPolicy

POLICIES = Kind(
    "algorithm",
    "treadle.policies",
    {name: f"policies:{policy}" for name, policy in POLICY_NAMES.items()},
    members=(("compute_actions",),),
)
_UNPLACED = "policies.built:"  # older runs name every class from build_policy so, wherever it was made


def policy_class(cfg: Mapping[str, Any]) -> "type[BuiltPolicy]":
    """The class that `policy.type` names."""
    kind = setting(cfg, "policy.type", None)
    if not isinstance(kind, str):
        problem = "is not set" if kind is None else f"should be a name (got {kind!r})"
        raise ConfigError(f"policy.type {problem}. Use {', '.join(BUILT_IN)}, or module:Name for your own.")
    is_unplaced = kind.startswith(_UNPLACED) and not imports.registered_objects([kind]) and "<" not in kind
    found = _unplaced_policy(kind) if is_unplaced else POLICIES.find(kind, "policy.type")
    if not (isinstance(found, type) and issubclass(found, policies.Policy) and hasattr(found, "settings")):
        raise ConfigError(f"policy.type: {kind} is not a policy class. Make one with build_policy.")
    return found  # type: ignore[return-value]  # a hand-written class with `settings` is used in the same way


def settings_of(cfg: Mapping[str, Any]) -> tuple[type[PolicySettings], TrainsOn]:
    """The class that checks `policy`, and what the policy trains on. For a built-in one, this imports no torch."""
    if isinstance(kind := setting(cfg, "policy.type", None), str) and kind in BUILT_IN:
        return BUILT_IN[kind][1], BUILT_IN[kind][1].trains_on
    found = policy_class(cfg)
    return found.settings, found.trains_on


def named_policy(
    observation_space: "Space", action_space: "Space", settings: Mapping[str, Any], **options: Any
) -> "BuiltPolicy":
    """A policy of the class that its own settings name."""
    return policy_class({"policy": settings})(observation_space, action_space, settings, **options)


@cache
def _unplaced_policy(kind: str) -> object:
    name = kind.removeprefix(_UNPLACED)
    own = "pass the class again: policy=NAME from Python, or policy.type=module:NAME"
    if name not in POLICY_NAMES.values():
        raise ConfigError(f"policy.type: {kind} does not say which module has that policy. To open the run, {own}.")
    log.warning(f"{kind} is taken to be Treadle's own {name}. If the run trained a variant of that name, {own}.")
    return getattr(policies, name)
