"""The `recipe` and `stages` of a config. A part that is named is imported, so that its mistakes show at once."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

from pydantic import model_validator

import middleware
from engine.config.parts import Kind, Part
from engine.errors import ConfigError

SUPPLIED = (
    "cfg",
    "policy",
    "policies",
    "envs",
    "eval_envs",
    "buffer_",
    "dataset",
    "observation_space",
    "action_space",
)
PLACES = ("before", "after", "replace")

RECIPES = Kind(
    "recipe",
    "treadle.recipes",
    {
        "on-policy": "treadle.recipes.on_policy:on_policy",
        "off-policy": "treadle.recipes.off_policy:off_policy",
        "offline": "treadle.recipes.offline:offline",
        "gradients": "treadle.recipes.gradients:gradients",
        "local-gradients": "treadle.recipes.gradients:local_gradients",
        "tasks": "treadle.recipes.meta:tasks",
        "model-tasks": "treadle.recipes.meta:model_tasks",
    },
    SUPPLIED,
)
_EXPORTED = {name: f"middleware:{name}" for name in dir(middleware)}
STAGES = Kind(
    "stage",
    "treadle.stages",
    {**_EXPORTED, "her": "treadle.recipes.enhancers:her", "sil": "treadle.recipes.enhancers:sil"},
    (*SUPPLIED, "ctx"),
    members=(("__stage_factory__",), ("__stage__",)),
)


class StageSettings(Part):
    """With no place, the stage goes last before evaluation."""

    fixed_on_resume = ("stages.*", "recipe.*")

    before: str | None = None
    after: str | None = None
    replace: str | None = None

    @model_validator(mode="after")
    def _has_one_place(self) -> Self:
        if len(given := [place for place in PLACES if getattr(self, place) is not None]) > 1:
            raise ValueError(f"{' and '.join(given)} each say where it goes. Keep one")
        return self

    @property
    def place(self) -> tuple[str, str] | None:
        """Such as ("before", "trainer")."""
        return next(((place, anchor) for place in PLACES if (anchor := getattr(self, place)) is not None), None)


def find_stage(name: str, key: str, kind: Kind = STAGES) -> Callable[..., Any]:
    if ":" not in name and name not in kind.built_in and name not in kind.installed():
        kind = replace(kind, built_in={each: kind.built_in[each] for each in built_in_stages()})  # for the message
    found = kind.find(name, f"{key}.type")
    if not callable(found) or (name in _EXPORTED and not _can_be_placed(found)):
        raise ConfigError(
            f"{key}.type: {name} is no stage. Name a function of ctx, or a function or class that makes one."
        )
    return found


def built_in_stages() -> list[str]:
    """The short names of those that a config can place."""
    found = {name: STAGES.find(name, "stages") for name in STAGES.built_in}
    return [name for name, each in found.items() if name not in _EXPORTED or _can_be_placed(each)]


def _can_be_placed(exported: object) -> bool:
    return hasattr(exported, "__stage_factory__") and not inspect.isabstract(exported)


def is_stage_itself(found: Callable[..., Any]) -> bool:
    """Whether it is called with the context, and does not make something that is."""
    if inspect.isclass(found) or "__stage_factory__" in getattr(found, "__dict__", ()):
        return False
    if hasattr(found, "__stage__") or not (inspect.isfunction(found) or isinstance(found, partial)):
        return True
    return _begins_with_context(found)


def takes_settings(found: Callable[..., Any]) -> bool:
    """False for a stage that is already built, as an object from Python may be."""
    if not is_stage_itself(found):
        return True
    return inspect.isfunction(found) and _begins_with_context(found)


def _begins_with_context(function: Callable[..., Any]) -> bool:
    return next(iter(inspect.signature(function).parameters), None) == "ctx"


def stages_in(group: object, path: str = "stages") -> dict[str, StageSettings]:
    """Those that are not null, in order."""
    if not isinstance(group, Mapping | None):
        raise ConfigError(f"{path} should give each stage a name, as in {path}: {{jitter: {{type: my_parts:jitter}}}}.")
    stages = {}
    for name in group or ():
        if not str(name).replace("-", "_").isidentifier() or name in (*dir(dict), "kwargs", "type", *PLACES):
            raise ConfigError(
                f"{path}.{name}: a stage cannot have that name. Write {path}.NAME.type, with another NAME."
            )
        if (given := (group or {})[name]) is not None:
            stages[name] = StageSettings.check(given, f"{path}.{name}")
    return stages


def checked_parts(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`recipe` and `stages` with their defaults filled in, where the config has them."""
    checked: dict[str, Any] = {}
    if settings.get("recipe") is not None:
        recipe = Part.check(settings["recipe"], "recipe")
        kwargs = RECIPES.filled(RECIPES.find(recipe.type, "recipe"), recipe.kwargs, "recipe")
        checked["recipe"] = recipe.with_kwargs(kwargs).model_dump()
    for name, stage in stages_in(settings.get("stages")).items():
        found = find_stage(stage.type, key := f"stages.{name}")
        if takes_settings(found):
            stage = stage.with_kwargs(STAGES.filled(found, stage.kwargs, key))
        elif stage.kwargs:
            raise ConfigError(f"{key}.kwargs cannot reach {stage.type}, which is already built. Name what builds it.")
        checked.setdefault("stages", {})[name] = stage.model_dump()
    return checked


def reads_data(parts: Mapping[str, Any], has_source: bool) -> bool:
    """Whether one of these checked parts needs `dataset`, or would take one if there is a source."""
    found = [find_stage(stage["type"], f"stages.{name}") for name, stage in parts.get("stages", {}).items()]
    found += [RECIPES.find(parts["recipe"]["type"], "recipe")] if "recipe" in parts else []
    wanted = [inspect.signature(each).parameters.get("dataset") for each in found if takes_settings(each)]
    return any(each and (has_source or each.default is each.empty) for each in wanted)
