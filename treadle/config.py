"""From a preset or file, and overrides, to a whole checked config."""

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from easydict import EasyDict

import policies
from engine import imports
from engine.config import documents
from engine.config.schema import EngineSettings, ReplaySettings, group, setting
from engine.errors import ConfigError, did_you_mean
from middleware.settings import HerSettings, reward_model_settings
from policies.settings import BUILT_IN, PolicySettings
from treadle.presets import presets

_GROUPS = (*EngineSettings.model_fields, "policy", "replay", "her", "reward_model")
# From Python, each of these groups may be given the thing itself in place of settings.
_NAMING_KEYS = {"env": "id", "policy": "type", "reward_model": "type"}


def load_config(preset: str | PathLike[str], *assignments: str, **overrides: Any) -> EasyDict:
    """The config of a preset or YAML file, with every default filled in.

    Change it with texts as on the command line (`"policy.nstep=3"`), or with keywords (`seed=1`,
    `policy={"nstep": 3}`). `env=`, `policy=` and `reward_model=` also take a name, or your own function or class.
    """
    path = _locate(preset)
    settings = documents.merge({"run": {"name": path.stem}}, _named(documents.read_yaml(path)))
    for changes in (_named(documents.parse_overrides(assignments)), _named(documents.expand(overrides))):
        kind = setting(settings, "reward_model.type", "none")
        if setting(changes, "reward_model.type", kind) != kind:
            settings.pop("reward_model", None)  # those settings were the other model's
        settings = documents.merge(settings, changes)
    return documents.to_easydict(_checked(settings))


def policy_class(cfg: Mapping[str, Any]) -> Any:
    """The class that `policy.type` names."""
    kind = setting(cfg, "policy.type", None)
    if isinstance(kind, str) and kind in BUILT_IN:
        return getattr(policies, BUILT_IN[kind][0])
    if not isinstance(kind, str) or ":" not in kind:
        problem = "is not set." if kind is None else f"'{kind}' is unknown.{did_you_mean(str(kind), BUILT_IN)}"
        raise ConfigError(f"policy.type {problem} Use {', '.join(BUILT_IN)}, or module:Name for your own.")
    found = imports.resolve(kind, "policy.type")
    if not (isinstance(found, type) and issubclass(found, policies.Policy) and hasattr(found, "settings")):
        raise ConfigError(f"policy.type: {kind} is not a policy class. Make one with build_policy.")
    return found


def _locate(preset: str | PathLike[str]) -> Path:
    known = presets()
    if isinstance(preset, str) and preset in known:
        return known[preset]
    if Path(preset).is_file():
        return Path(preset)
    raise ConfigError(
        f"There is no preset or file '{preset}'.{did_you_mean(str(preset), known)} The presets are {', '.join(known)}."
    )


def _named(settings: dict[str, Any]) -> dict[str, Any]:
    """Spell `env=X` as `env.id=X`, and record an object there by name."""
    for name, key in _NAMING_KEYS.items():
        if name not in settings:
            continue
        given = dict(settings[name]) if isinstance(settings[name], Mapping) else {key: settings[name]}
        if callable(given.get(key)) or hasattr(given.get(key), "estimate"):
            given[key] = imports.name_of(given[key])
        elif hasattr(given.get(key), "step"):
            raise ConfigError("Training and evaluation need environments of their own. Pass env=lambda: make_it().")
        settings[name] = given
    return settings


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    for name in settings.keys() - set(_GROUPS):
        raise ConfigError(f"{name}: no such setting.{did_you_mean(name, _GROUPS)} Known here: {', '.join(_GROUPS)}.")
    engine = EngineSettings.of(settings)
    own = {name: _in_steps(value, engine.run.env_steps) for name, value in settings.items() if name != "env"}
    kind = setting(own, "policy.type", None)
    built_in = isinstance(kind, str) and kind in BUILT_IN
    policy_settings: type[PolicySettings] = BUILT_IN[kind][1] if built_in else policy_class(own).settings
    groups: dict[str, Any] = {"policy": group(own, "policy", policy_settings)}
    if (policy_settings if built_in else policy_class(own)).trains_on == "replay":
        groups["replay"] = group(own, "replay", ReplaySettings)
        groups["her"] = None if own.get("her") is None else group(own, "her", HerSettings)
    else:
        for name in ("replay", "her"):
            if own.get(name) is not None:
                raise ConfigError(f"{name}: {kind} trains on fresh data and has no replay. Unset it, or use dqn.")
    groups["reward_model"] = reward_model_settings(own)
    dumped = {name: None if each is None else documents.plain(each.model_dump()) for name, each in groups.items()}
    checked = {**engine.model_dump(), **dumped}
    checked["env"].update(kwargs=engine.env.kwargs, wrappers=[dict(each) for each in engine.env.wrappers])  # as given
    return checked


def _in_steps(value: Any, env_steps: int) -> Any:
    """Turn a schedule's `[50%, value]` into the step at that share of the run."""
    match value:
        case Mapping():
            return {key: item if key == "kwargs" else _in_steps(item, env_steps) for key, item in value.items()}
        case [str(share), level] if re.fullmatch(r"\d+(\.\d+)? ?%", share):
            return [round(float(share[:-1]) * env_steps / 100), level]
        case [*items]:
            return [_in_steps(item, env_steps) for item in items]
    return value
