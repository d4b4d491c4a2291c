"""What to say about a key that is no setting."""

from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any, get_args

from pydantic import BaseModel

# What other libraries call these.
_SYNONYMS = {
    "gamma": "discount_factor",
    "lr": "learning_rate",
    "n_envs": "num_envs",
    "n_epochs": "epochs",
    "buffer_size": "size",
    "total_timesteps": "env_steps",
}
_CLOSE, _VERY_CLOSE = 0.6, 0.8


def group_in(annotation: Any) -> type[BaseModel] | None:
    """The group of settings that a field holds, alone, optionally or in a list."""
    return next((kind for kind in (annotation, *get_args(annotation)) if hasattr(kind, "model_fields")), None)


def fields_of(group: type[BaseModel] | None) -> dict[str, Any]:
    """The annotation of each of a group's settings."""
    return {name: field.annotation for name, field in group.model_fields.items()} if group else {}


def no_such_setting(path: str, name: str, known: Mapping[str, Any], around: Mapping[str, Any] | None = None) -> str:
    """The message for `name` in the group at `path`, whose fields are `known`. `around` has fields by their full keys.

    It suggests a name from the group, or else the full key of a setting elsewhere that is a better match.
    """
    prefix = f"{path}." if path else ""
    elsewhere = _keys({prefix + each: annotation for each, annotation in known.items()} | dict(around or {}))
    scores = {key: _likeness(name, key) for key in known}
    scores |= {key: score for key in elsewhere if (score := _likeness(name, key)) >= _VERY_CLOSE}
    best = max(scores, key=scores.__getitem__, default=None)
    hint = f" Did you mean '{best}'?" if best is not None and scores[best] >= _CLOSE else ""
    return f"{prefix}{name}: no such setting.{hint} Known here: {', '.join(known)}."


def _likeness(typed: str, key: str) -> float:
    name = key.rpartition(".")[2]
    spellings = [name, *(other for other, ours in _SYNONYMS.items() if ours == name)]
    return max(SequenceMatcher(None, typed.lower(), spelling).ratio() for spelling in spellings)


def _keys(fields: Mapping[str, Any]) -> Iterator[str]:
    for key, annotation in fields.items():
        yield key
        if getattr(annotation, "__origin__", None) is not list:
            yield from (f"{key}.{inner}" for inner in _keys(fields_of(group_in(annotation))))
