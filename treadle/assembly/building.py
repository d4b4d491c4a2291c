"""Building one recipe's stages, or one stage."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial, update_wrapper

from engine import ConfigError, TreadleError, task
from engine.config.imports import where_raised
from engine.config.parts import Part
from engine.data.memory import is_lack_of_memory
from engine.runner.declaration import Middleware, Void, declaration_of
from middleware.reward_models.settings import models_in
from policies import Policy
from treadle.assembly.supplies import Supplies
from treadle.config.stages import RECIPES, STAGES, StageSettings, find_stage, is_stage_itself, takes_settings

# What an algorithm's own code names needs no vetting, even in a stranger's run.
_OWN_RECIPES, _OWN_STAGES = replace(RECIPES, members=None), replace(STAGES, members=None)
_ENDING = {"interaction_evaluator", "diagnostics_logger", "metrics_logger", "progress_bar"}
_USUAL_RECIPES = {"fragments": "on-policy", "episodes": "on-policy", "replay": "off-policy", "dataset": "offline"}


@dataclass(frozen=True)
class AddedStage:
    name: str
    settings: StageSettings
    key: str  # what asked for it, for messages
    is_configured: bool = False  # it is from `stages`, and not from an algorithm or a group such as `her`
    policies: frozenset[str] | None = None  # among several, those that it is for; None for all

    def names_config(self) -> bool:
        found = find_stage(self.settings.type, self.key)
        return not takes_settings(found) or "cfg" in inspect.signature(found).parameters

    def build(self, supplies: Supplies) -> Middleware:
        kind = STAGES if self.is_configured else _OWN_STAGES
        found = find_stage(self.settings.type, self.key, kind)
        if not takes_settings(found):
            return _named(found if inspect.isfunction(found) or isinstance(found, Void) else _Named(found), self.name)
        if is_stage_itself(found):
            arguments = supplies.plus(ctx=...).arguments(kind, found, self.settings.kwargs, self.key)
            del arguments["ctx"]
            return _named(found, self.name, **arguments)
        roles = getattr(getattr(found, "__stage_factory__", None), "roles", None)
        if roles and "dataset" in supplies and not any(map(task.has_role, roles)):
            supplies = supplies.plus(dataset=...)  # the factory is not run here, and the file may be on another machine
        arguments = supplies.arguments(kind, found, self.settings.kwargs, self.key)
        with _blaming(self.key) if self.is_configured else nullcontext():
            stage = found(**arguments)
        if not callable(stage):
            raise ConfigError(f"{self.key}: {self.settings.type} gave {stage!r}. Have it return a function of ctx.")
        return _named(stage, self.name)


def recipe_stages(supplies: Supplies) -> list[Middleware]:
    """Those of the config's `recipe`, or else of the one that the policy's algorithm names."""
    given = supplies["cfg"].get("recipe")
    kind, part = (RECIPES, given) if given else (_OWN_RECIPES, _default_recipe(supplies["policy"]))
    recipe = Part.check(part, "recipe")
    function = kind.find(recipe.type, "recipe")
    arguments = supplies.arguments(kind, function, recipe.kwargs, "recipe")
    with _blaming("recipe") if given else nullcontext():
        returned = function(**arguments)
    if not isinstance(returned, Iterable) or not (stages := list(returned)):
        raise ConfigError(
            f"recipe: {recipe.type} gave {returned!r}. Have it return a list of stages, and not use them."
        )
    for stage in stages:
        if not callable(stage):
            raise ConfigError(f"recipe: {recipe.type} gave {stage!r} among its stages. Each is a function of ctx.")
    if doubled := min(_declared_names(stages) & _ENDING, default=None):
        raise ConfigError(
            f"recipe: {recipe.type} has {doubled}, which Treadle adds itself. Take it out. To have your own, "
            f"set stages.NAME.replace={doubled}."
        )
    if models_in(supplies["cfg"]) and "reward_estimator" not in _declared_names(stages):
        raise ConfigError(
            f"reward_model would have no effect: the recipe {recipe.type} does not apply it. Give that recipe the "
            "stage reward_estimator(cfg, make_reward_model(cfg, envs)), or set reward_model.type=none."
        )
    return stages


def inner_stages(stage: Middleware) -> tuple[Middleware, ...] | None:
    """Those of a container such as `update_loop`: a declared factory that takes `*stages`."""
    declaration = declaration_of(stage)
    inner = declaration.arguments.get("stages") if declaration else None
    return inner if isinstance(inner, tuple) and all(map(callable, inner)) else None


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except TreadleError as error:
        raise ConfigError(f"{key}: {error}") from error
    except Exception as error:
        if is_lack_of_memory(error):
            raise
        raise ConfigError(f"{key}: it cannot be built, {where_raised(error)}: {error!r}.") from error


def _declared_names(stages: Iterable[Middleware]) -> set[str]:
    names = {declaration.name for stage in stages if (declaration := declaration_of(stage))}
    return names.union(*(_declared_names(inner_stages(stage) or ()) for stage in stages))


def _default_recipe(policy: Policy) -> object:
    if type(policy).recipe is not None:
        return type(policy).recipe
    if policy.adapts and policy.trains_on in ("fragments", "episodes"):
        return "tasks" if policy.adapts_to_tasks else "model-tasks"
    return _USUAL_RECIPES[policy.trains_on]


def _named(stage: Middleware, name: str, /, **arguments: object) -> Middleware:
    if inspect.isfunction(stage):  # the same function may serve several stages
        stage = update_wrapper(partial(stage, **arguments), stage)
        del vars(stage)["__wrapped__"]  # or its signature would still ask for the arguments
        if declaration := declaration_of(stage):
            vars(stage)["__stage__"] = replace(declaration, arguments={**declaration.arguments, **arguments})
    elif inspect.ismethod(stage) or not hasattr(stage, "__dict__"):
        stage = _Named(stage)
    vars(stage)["__stage_name__"] = name
    return stage


class _Named(partial[object]):
    """A name for a method, or for an object that may serve twice. It keeps the object's state and events."""

    def __getattr__(self, name: str) -> object:
        return getattr(getattr(self.func, "__self__", self.func), name)
