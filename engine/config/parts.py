"""Parts: what a config names, as `NAME` or `{type: NAME, kwargs: {...}}`. Built-in ones come this way too."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from importlib.metadata import EntryPoint, entry_points
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, field_validator, model_validator

from engine.config import imports
from engine.config.documents import unsaveable
from engine.config.signatures import Keywords
from engine.config.trust import Members, is_installed
from engine.config.types import Settings
from engine.errors import ConfigError, did_you_mean


def saveable(kwargs: dict[str, Any]) -> dict[str, Any]:
    if names := unsaveable(kwargs):
        raise ValueError(f"{names[0]} should be a plain value, for config.yaml. Pass objects inside your own function")
    return kwargs


Kwargs = Annotated[
    dict[str, Any], BeforeValidator(lambda given: {} if given is None else given), AfterValidator(saveable)
]


class Part(Settings):
    """`type` is a short name or `module:Name`. From Python it may be the object, which is recorded by name."""

    type: str
    kwargs: Kwargs = {}  # noqa: RUF012 (pydantic copies defaults)

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, given: object) -> object:
        if isinstance(given, str) or callable(given):
            return {"type": given}
        if not isinstance(given, Mapping | Part) or "type" not in dict(given):
            raise ValueError("should be a name, or {type: NAME, kwargs: {...}}, where NAME may be module:Name")
        return given

    @field_validator("type", mode="before")
    @classmethod
    def _by_name(cls, given: object) -> object:
        return imports.name_of(given) if callable(given) else given

    def with_kwargs(self, kwargs: Mapping[str, object]) -> Self:
        return self.model_copy(update={"kwargs": dict(kwargs)})


@dataclass(frozen=True)
class Kind:
    """One kind of part, and how to find, check and build one. Each method's `key` is the part's, for messages."""

    noun: str
    group: str | None = None  # of entry points, by which installed packages add short names
    built_in: Mapping[str, str] = field(default_factory=dict)  # from a short name to module:Name
    supplied: tuple[str, ...] = ()  # it is handed those of these that it names
    positional: tuple[str, ...] = ()  # and these first, whatever it calls them
    members: Members | None = ()  # a stranger's config may name a library's part only if it has these
    strict: bool = True  # false where configs from before annotations were checked must keep working

    def installed(self) -> dict[str, EntryPoint]:
        """The short names that packages add. Nothing is imported."""
        found: dict[str, EntryPoint] = {}
        for entry in entry_points(group=self.group) if self.group else ():
            if entry.name not in self.built_in:
                found.setdefault(entry.name, entry)
        return found

    def find(self, name: str, key: str) -> Any:
        """The object behind a short name or `module:Name`."""
        if name in self.built_in:
            module, _, attribute = self.built_in[name].partition(":")
            return reduce(getattr, attribute.split("."), importlib.import_module(module))
        if ":" in name:
            return imports.resolve(name, key, self.members)
        entry = self._entry_point(name, key)
        by_package = entry.dist is not None and is_installed(str(entry.dist.locate_file("")))
        return imports.resolve(f"{entry.module}:{entry.attr}", key, None if by_package else self.members)

    def keywords(self, function: Callable[..., object], key: str) -> Keywords:
        if not callable(function):
            raise ConfigError(f"{key} names {function!r}, which is no {self.noun}. Name a class or a function.")
        return Keywords(function, key, self.positional)

    def filled(self, function: Callable[..., object], kwargs: Mapping[str, object], key: str) -> dict[str, object]:
        """Checked `kwargs` for a config, with each default that it can hold."""
        keywords = self.keywords(function, key)
        checked = keywords.checked(kwargs, self.supplied, self.strict)
        given = {name: value if _comes_back(value) else kwargs[name] for name, value in checked.items()}
        defaults = {name: value for name, value in keywords.defaults().items() if name not in self.supplied}
        return {**{name: value for name, value in defaults.items() if _comes_back(value)}, **given}

    def arguments(
        self, function: Callable[..., object], kwargs: Mapping[str, object], key: str, supplied: Mapping[str, object]
    ) -> dict[str, object]:
        """The keywords to call it with. Of `supplied`, only what it names is looked up."""
        keywords = self.keywords(function, key)
        offered = [name for name in self.supplied if name in supplied]
        checked = keywords.checked(kwargs, offered, self.strict)
        return {**{name: supplied[name] for name in offered if name in keywords.parameters}, **checked}

    @contextmanager
    def explaining(self, function: Callable[..., object], kwargs: Mapping[str, object], key: str) -> Iterator[None]:
        """Around a call with `kwargs` that were not checked strictly. If it fails, one of a wrong type is the cause."""
        try:
            yield
        except (TypeError, AttributeError):
            self.keywords(function, key).refuse_wrong_types(kwargs)
            raise

    def build(self, part: Part, key: str, *positional: object, **supplied: object) -> Any:
        function = self.find(part.type, key)
        return function(*positional, **self.arguments(function, part.kwargs, key, supplied))

    def _entry_point(self, name: str, key: str) -> EntryPoint:
        entries = {each.value: each for each in entry_points(group=self.group, name=name)} if self.group else {}
        if len(entries) > 1:
            raise ConfigError(f"{key}: several packages add the {self.noun} '{name}'. Write {' or '.join(entries)}.")
        if not entries:
            known = [*self.built_in, *self.installed()]
            hint = did_you_mean(name, [":".join(name.rsplit(".", 1))] if "." in name else known)
            raise ConfigError(
                f"{key}: unknown {self.noun} '{name}'.{hint} "
                f"Use {', '.join([*known, ''])}{'or ' * bool(known)}module:Name for your own."
            )
        return entries.popitem()[1]


def _comes_back(value: object) -> bool:
    """Whether YAML gives this value back as it is. A tuple would come back as a list."""
    return value is None or (type(value) in (bool, int, float, str) and value == value)
