"""Which settings may change when a run is resumed. Saved state was shaped by the others, and would override them."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from engine.config.documents import plain
from engine.config.saved import differences
from engine.config.schema import setting
from engine.config.types import IS_FIXED
from engine.errors import ConfigError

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
    saved: Mapping[str, Any] | None, cfg: Mapping[str, Any] | None, among: tuple[str, ...] | None = None
) -> None:
    """A setting that only one side has is let through: a later release may add one. `among` narrows the keys."""
    faults = [
        f"{key} cannot change once a run has begun: it was {before!r}, and is now {now!r}."
        for key, before, now in _changes(saved or {}, plain(cfg or {}))
        if (_is_fixed(key) and (among is None or any(_fits(key, pattern) for pattern in among)))
        or (key == "env.id" and among is None and None in (before, now))  # an evaluator would come or go
    ]
    if faults:
        raise ConfigError("\n".join([*faults, "Put it back, or start a new run."]))


def changes_returns(saved: Mapping[str, Any] | None, cfg: Mapping[str, Any] | None) -> bool:
    """Whether an evaluation now measures something else."""
    before, now = (str([plain(setting(each or {}, *key)) for key in _MEASURING.items()]) for each in (saved, cfg))
    return before != now


def _is_fixed(key: str) -> bool:
    key = re.sub(r"^agents\.policies\.[^.]+\.", "policy.", key)
    return IS_FIXED.get(max((pattern for pattern in IS_FIXED if _fits(key, pattern)), key=len, default=""), False)


def _fits(key: str, pattern: str) -> bool:
    return fnmatchcase(key, pattern) or pattern == f"{key}.*"


def _changes(saved: Mapping[str, Any], cfg: Mapping[str, Any]) -> Iterator[tuple[str, object, object]]:
    """The differences that give a setting another meaning."""
    for key, before, now, is_missing in differences(saved, cfg):
        has_gained_keys = isinstance(before, Mapping) and isinstance(now, Mapping)
        code_has_moved = key.endswith("type") and ":" in str(before) and ":" in str(now)
        stays_raw = key.endswith("normalize.rewards") and before is False and now == "auto"  # auto follows the weights
        if not (is_missing or has_gained_keys or code_has_moved or stays_raw):
            yield key, before, now
