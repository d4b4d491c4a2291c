"""Which settings may change when a run is resumed. Saved state was shaped by the others, and would override them."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from engine.config.documents import plain
from engine.errors import ConfigError

_FIXED = (
    "seed",
    "env.type",
    "env.num_envs",
    "env.frame_stack",
    "env.mask_from_info",
    "run.collectors",
    "run.evaluators",
    "policy.*",
    "replay.*",
    "reward_model.*",
)
_FREE_AMONG_THOSE = (
    "policy.learn.*",
    "policy.explore.*",
    "policy.collect.steps_per_env",
    "policy.gae_lambda",
    "policy.vtrace.*",
    "replay.beta",
    "reward_model.weight",
    "reward_model.learning_rate",
)


def refuse_changes(saved: Mapping[str, Any] | None, cfg: Mapping[str, Any] | None) -> None:
    """A setting that only one side has is let through: a later release may add one."""
    faults = [
        f"{key} cannot change when a run is resumed: it was {before!r}, and is now {now!r}."
        for key, before, now in _differences(saved or {}, plain(cfg or {}), "")
        if _among(key, _FIXED) and not _among(key, _FREE_AMONG_THOSE)
    ]
    if faults:
        raise ConfigError("\n".join([*faults, "Put it back, or start a new run."]))


def _among(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) or pattern == f"{key}.*" for pattern in patterns)


def _differences(before: Any, now: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        for key in before:
            if key in now:
                yield from _differences(before[key], now[key], f"{path}.{key}".lstrip("."))
    elif before != now and str(before).rstrip("'") != str(now).rstrip("'"):  # primes tell apart objects of one name
        yield path, before, now
