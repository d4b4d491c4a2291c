"""Laying one file's or override's settings over those before it."""

from collections.abc import Mapping
from typing import Any

from engine.config import documents
from engine.config.schema import setting
from engine.errors import ConfigError, did_you_mean
from middleware.reward_models.settings import PART_KEYS
from treadle.config.stages import PLACES

PARTS = ("recipe", "stages", "policy.model.encoder", "log.to")


def layered(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    base = dict(base)
    kind = setting(base, "reward_model.type", "none")
    if setting(changes, "reward_model.type", kind) != kind:
        base.pop("reward_model", None)  # those settings were the other model's
    if setting(changes, "policy.collect.episodes", None):
        (setting(base, "policy.collect", None) or {}).pop("steps_per_env", None)  # episodes take its place
    return with_parts_merged(base, changes)


def with_parts_merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """As `documents.merge`, but a part's name and its `kwargs` may come one after the other."""
    merged = documents.merge(base, changes)
    stages, models = changes.get("stages"), changes.get("reward_model")
    paths = [("recipe",), ("policy", "model", "encoder"), ("log", "to")]
    paths += [("stages", name) for name in (stages if isinstance(stages, Mapping) else ())]
    within = [(), *((str(name),) for name in (models if isinstance(models, Mapping) else ()))]
    paths += [("reward_model", *group, key) for group in within for key in PART_KEYS]
    for *groups, name in paths:
        before, after = (setting(each, ".".join([*groups, name]), None) for each in (base, changes))
        if before is not None and after is not None:
            (setting(merged, ".".join(groups)) if groups else merged)[name] = _part(before, after)
    return merged


def refuse_idle_removals(base: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    """A misspelt `stages.NAME=null` would leave the stage in."""
    known, given = base.get("stages"), changes.get("stages")
    known = known if isinstance(known, Mapping) else {}
    for name in given if isinstance(given, Mapping) else ():
        if changes["stages"][name] is None and name not in known:
            raise ConfigError(
                f"stages.{name}=null would have no effect: the config's `stages` has none of that name."
                f"{did_you_mean(name, known)}"
            )


def _part(before: object, after: object) -> object:
    """Another name alone is a new part in the same place, and a new place takes that of the old."""
    old = dict(before) if isinstance(before, Mapping) else {"type": before}
    place = {key: old.pop(key) for key in PLACES if old.get(key) is not None}
    if after == old.get("type"):
        return before
    if not isinstance(after, Mapping):
        kept = place if "type" in old else {**old, **place}
        return {"type": after, **kept} if kept else after
    is_moved = any(after.get(key) is not None for key in PLACES)
    return documents.merge(old if is_moved else {**old, **place}, after)
