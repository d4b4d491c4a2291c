"""Configs as YAML, as `key=value` overrides, as plain dicts and as the EasyDict that users hold."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from easydict import EasyDict
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from engine.errors import ConfigError
from engine.imports import name_of


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        document = OmegaConf.to_container(OmegaConf.load(path), resolve=False)
    except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise ConfigError(f"Cannot read {path} as UTF-8 YAML: {error}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{path} should hold `key: value` settings, not a list.")
    return expand(document)


def to_yaml(cfg: Mapping[str, Any]) -> str:
    return OmegaConf.to_yaml(plain(cfg))


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Nested settings from `a.b=value` texts, each value read as YAML."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals and text):
            raise ConfigError(f"'{assignment}' should be key=value, such as seed=1 or env.id=Acrobot-v1.")
        try:
            parsed = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]), resolve=False)
        except (yaml.YAMLError, OmegaConfBaseException) as error:
            raise ConfigError(f"{key}: cannot read the value {text!r}: {error}") from None
        assert isinstance(parsed, dict)
        settings = merge(settings, expand({key: parsed["value"]}))
    return settings


def expand(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """Nest dotted keys at any depth, except among the keyword arguments that go to an environment."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        parts = str(key).split(".")
        if isinstance(value, Mapping) and "kwargs" not in parts:
            value = expand(value)
        for part in reversed(parts):
            value = {part: value}
        nested = merge(nested, value)
    return nested


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_groups = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if both_groups else value
    return merged


def plain(value: Any) -> Any:
    """A copy that YAML can hold. Other objects are recorded by name."""
    if isinstance(value, Mapping):
        return {key: plain(value[key]) for key in value}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if callable(value):
        return name_of(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


def to_easydict(settings: Mapping[str, Any]) -> EasyDict:
    """Keyword arguments stay plain dicts: in an EasyDict, a key such as `items` would hide a method."""
    env = settings["env"]
    kept = {"kwargs": dict(env["kwargs"]), "wrappers": list(env.get("wrappers", ()))}
    cfg = EasyDict({**settings, "env": {**env, **dict.fromkeys(kept)}})
    for name, value in kept.items():
        dict.__setitem__(cfg.env, name, value)
        object.__setattr__(cfg.env, name, value)
    return cfg
