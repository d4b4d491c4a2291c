"""Configs as YAML, as `key=value` overrides, as plain dicts and as the EasyDict that users hold."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from easydict import EasyDict

from engine.config import yaml_text
from engine.config.imports import name_of
from engine.errors import ConfigError


class ShareOfRun(int):
    """A schedule's step that was given as a share of `run.env_steps`. It is saved so, and moves if that changes."""

    text: str

    def __new__(cls, step: int, text: str = "") -> "ShareOfRun":
        share = super().__new__(cls, step)
        share.text = text
        return share


def read_yaml(path: Path) -> dict[str, Any]:
    """Settings, in which a dotted key stands for nested groups."""
    document = read_mapping(path)
    try:
        return expand(document)
    except ConfigError as error:
        raise ConfigError(f"In {path}: {error}") from None


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(yaml_text.MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error}") from None
    document = yaml_text.parse(text, str(path))
    if not isinstance(document, dict | None):
        found = "a list" if isinstance(document, list) else "one value: is a space missing after a colon?"
        raise ConfigError(f"{path} should hold `key: value` settings, not {found}")
    return document or {}


def to_yaml(cfg: Mapping[str, Any]) -> str:
    return yaml_text.dump(plain(cfg))


def check_readable(cfg: Mapping[str, Any]) -> None:
    """Refuse a config whose run could not be opened again, as one with a large array from Python."""
    yaml_text.parse(to_yaml(cfg).encode(), "the config as a run would save it")


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Nested settings from `a.b=value` texts, each value read as YAML. A later text wins."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise ConfigError(f"'{assignment}' should be key=value, such as seed=1 or env.id=Acrobot-v1.")
        if text[0] not in "'\"[{" and " #" in f" {text}":
            raise ConfigError(f"{key}: YAML would take the # in {text!r} for a comment. Quote the value.")
        value = yaml_text.parse(text.encode(errors="surrogateescape"), f"the value {text[:50]!r} of {key}")
        settings = merge(settings, expand({key: value}))
    return settings


def expand(settings: Mapping[Any, Any], path: tuple[str, ...] = ()) -> dict[str, Any]:
    """Nest dotted keys at any depth, except inside the `kwargs` that go to the user's code."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        parts = str(key).split(".")
        if len(path) + len(parts) > yaml_text.DEEPEST:
            raise ConfigError(f"{'.'.join([*path, *parts][:3])}... {yaml_text.TOO_DEEP}.")
        if isinstance(value, Mapping) and "kwargs" not in parts:
            value = expand(value, (*path, *parts))
        for part in reversed(parts):
            value = {part: value}
        nested = _joined(nested, value, path)
    return nested


def _joined(first: dict[str, Any], second: Mapping[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    """Add `second` to `first`, in place. They must not both give one setting."""
    for key, value in second.items():
        if key not in first:
            first[key] = value
        elif isinstance(value, Mapping) and isinstance(first[key], Mapping):
            first[key] = _joined(dict(first[key]), value, (*path, str(key)))
        else:
            raise ConfigError(f"duplicate key '{'.'.join([*path, str(key)])}', in two spellings. Keep one.")
    return first


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_groups = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if both_groups else value
    return merged


def plain(value: Any, depth: int = 0) -> Any:
    """A copy that YAML can hold. Other objects are recorded by name."""
    if depth > yaml_text.DEEPEST:
        raise ConfigError(f"A setting {yaml_text.TOO_DEEP}.")
    if isinstance(value, Mapping):
        return {_plain_key(key): plain(value[key], depth + 1) for key in value}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, ShareOfRun):
        return value.text
    if callable(value):
        return name_of(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist(), depth)
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


def unsaveable(kwargs: Mapping[str, Any]) -> list[str]:
    """The names of those values that would come back from YAML as something else, tuples aside."""

    def is_plain(value: Any, depth: int = 0) -> bool:
        if depth < yaml_text.DEEPEST and isinstance(value, Mapping | list | tuple):
            return all(is_plain(item, depth + 1) for item in (value.values() if isinstance(value, Mapping) else value))
        return value is None or isinstance(value, Real | str)

    return [name for name, value in kwargs.items() if not is_plain(value)]


def texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in [value[key] for key in value] if isinstance(value, Mapping) else value:
            yield from texts_in(item)


def _plain_key(key: Any) -> Any:
    return str(key) if isinstance(key, tuple) else plain(key)


def for_pickling(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """What `to_easydict` turns back into this config. Unpickling an EasyDict would make one of its kwargs."""
    return {**cfg, "env": dict(cfg["env"]), "eval": {**cfg["eval"], "env": dict(cfg["eval"]["env"])}}


def to_easydict(settings: Mapping[str, Any]) -> EasyDict:
    """Keyword arguments stay plain dicts: in an EasyDict, a key such as `items` would hide a method."""
    settings = _with_safe_kwargs(settings)
    own = settings.get("eval", {}).get("env")
    if own is None:
        cfg = EasyDict({**settings, "env": {}})
    else:
        cfg = EasyDict({**settings, "env": {}, "eval": {**settings["eval"], "env": {}}})
        _fill(cfg.eval.env, own)
    _fill(cfg.env, {**settings["env"], "wrappers": settings["env"].get("wrappers", [])})
    return cfg


class _Keywords(EasyDict):
    """Keys that cannot be attributes. An EasyDict that holds these leaves them as they are."""

    __init__, __setitem__ = dict.__init__, dict.__setitem__


def _with_safe_kwargs(group: Mapping[str, Any]) -> dict[str, Any]:
    safe = dict(group)
    for key, value in safe.items():
        if key == "kwargs" and isinstance(value, Mapping):
            safe[key] = _Keywords(value) if any(hasattr(dict, str(name)) for name in value) else value
        elif isinstance(value, Mapping):
            safe[key] = _with_safe_kwargs(value)
    return safe


def _fill(group: EasyDict, settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        copied = dict(value) if name == "kwargs" else list(value) if isinstance(value, list | tuple) else value
        dict.__setitem__(group, name, copied)
        object.__setattr__(group, name, copied)
