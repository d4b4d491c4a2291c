"""Which settings may change when a run is resumed. Saved state was shaped by the others, and would override them."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from engine.config.documents import plain
from engine.config.saved import differences
from engine.config.schema import setting
from engine.errors import ConfigError

_FIXED = (
    "seed",
    "env.type",
    "env.num_envs",
    "env.frame_stack",
    "env.mask_from_info",
    "env.mask_from_method",
    "run.collectors",
    "run.evaluators",
    "run.init_from",
    "data.action_space",
    "data.observation_space",
    "data.cut_at_time_limit",
    "agents.*",
    "policy.*",
    "replay.*",
    "reward_model.*",
    "mbpo.model.members",
    "mbpo.model.deterministic",
    "mbpo.model.hidden_sizes",
    "mbpo.held_out_share",
    "mb_mpo.model.members",
    "mb_mpo.model.elites",
    "mb_mpo.model.deterministic",
    "mb_mpo.model.hidden_sizes",
    "mb_mpo.held_out_share",
    "mb_mpo.replay_size",
    "her.info_bytes",
    "sil.size",
    "sil.alpha",
    "sil.preload",
)
_FREE_AMONG_THOSE = (
    "agents.policies.*.learn.*",
    "agents.policies.*.explore.*",
    "*.influence.weight",
    "policy.learn.*",
    "policy.explore.*",
    "policy.collect.steps_per_env",
    "policy.collect.tasks",
    "policy.gae_lambda",
    "policy.vtrace.*",
    "policy.vae.learning_rate",
    "policy.vae.*_weight",
    "replay.beta",
    "replay.device",
    "reward_model.weight",
    "reward_model.*.weight",
    "reward_model.learning_rate",
    "reward_model.*.learning_rate",
)
# What a run that was saved before these settings existed had in effect.
_BEFORE_THE_SETTING = {"env.mask_from_method": "false", "data.cut_at_time_limit": "false"}
_MEASURING: dict[str, Any] = {
    "env.id": None,
    "env.kwargs": None,
    "env.wrappers": None,
    "eval.max_episode_steps": None,
    "eval.deterministic": True,
    "eval.env.kwargs": {},
    "eval.env.wrappers": None,
}


def as_when_saved(saved: Mapping[str, Any]) -> list[str]:
    """The `key=value` texts to add to a run's own config, so that it goes on as it began."""
    return [
        f"{key}={value}"
        for key, value in _BEFORE_THE_SETTING.items()
        if saved.get(key.partition(".")[0]) and setting(saved, key, None) is None
    ]


def refuse_changes(
    saved: Mapping[str, Any] | None, cfg: Mapping[str, Any] | None, among: tuple[str, ...] = _FIXED
) -> None:
    """A setting that only one side has is let through: a later release may add one."""
    faults = [
        f"{key} cannot change once a run has begun: it was {before!r}, and is now {now!r}."
        for key, before, now in _changes(saved or {}, plain(cfg or {}))
        if (_among(key, among) and not _among(key, _FREE_AMONG_THOSE))
        or (key == "env.id" and among is _FIXED and None in (before, now))  # an evaluator would come or go
    ]
    if faults:
        raise ConfigError("\n".join([*faults, "Put it back, or start a new run."]))


def changes_returns(saved: Mapping[str, Any] | None, cfg: Mapping[str, Any] | None) -> bool:
    """Whether an evaluation now measures something else."""
    before, now = (str([plain(setting(each or {}, *key)) for key in _MEASURING.items()]) for each in (saved, cfg))
    return before != now


def _among(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) or pattern == f"{key}.*" for pattern in patterns)


def _changes(saved: Mapping[str, Any], cfg: Mapping[str, Any]) -> Iterator[tuple[str, object, object]]:
    """The differences that give a setting another meaning."""
    for key, before, now, is_missing in differences(saved, cfg):
        has_gained_keys = isinstance(before, Mapping) and isinstance(now, Mapping)
        code_has_moved = key.endswith("type") and ":" in str(before) and ":" in str(now)
        stays_raw = key.endswith("normalize.rewards") and before is False and now == "auto"  # auto follows the weights
        if not (is_missing or has_gained_keys or code_has_moved or stays_raw):
            yield key, before, now
