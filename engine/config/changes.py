"""Which settings may change when a run is resumed. Saved state was shaped by the others, and would override them."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from engine.config.documents import plain
from engine.config.schema import setting
from engine.errors import ConfigError

_FIXED = (
    "seed",
    "env.type",
    "env.num_envs",
    "env.frame_stack",
    "env.mask_from_info",
    "run.collectors",
    "run.evaluators",
    "run.init_from",
    "data.action_space",
    "data.observation_space",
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


def refuse_changes(
    saved: Mapping[str, Any] | None, cfg: Mapping[str, Any] | None, among: tuple[str, ...] = _FIXED
) -> None:
    """A setting that only one side has is let through: a later release may add one."""
    faults = [
        f"{key} cannot change once a run has begun: it was {before!r}, and is now {now!r}."
        for key, before, now in _differences(saved or {}, plain(cfg or {}), "")
        if (_among(key, among) and not _among(key, _FREE_AMONG_THOSE))
        or (key == "env.id" and among is _FIXED and None in (before, now))  # an evaluator would come or go
    ]
    if faults:
        raise ConfigError("\n".join([*faults, "Put it back, or start a new run."]))


def changes_returns(saved: Mapping[str, Any] | None, cfg: Mapping[str, Any] | None) -> bool:
    """Whether an evaluation now measures something else."""
    measured = ("env.id", "env.kwargs", "env.wrappers", "eval.max_episode_steps")
    before, now = (str([plain(setting(each or {}, key, None)) for key in measured]) for each in (saved, cfg))
    return before != now


def _among(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) or pattern == f"{key}.*" for pattern in patterns)


def _differences(before: Any, now: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        for key in before:
            if key in now:
                yield from _differences(before[key], now[key], f"{path}.{key}".lstrip("."))
    elif before != now and not (path.endswith("type") and ":" in str(before) and ":" in str(now)):  # code may move
        yield path, before, now
