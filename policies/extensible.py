"""Groups of settings that a user's algorithm extends, perhaps with a key that Treadle has since added too."""

from collections.abc import Mapping
from typing import ClassVar, Self

from pydantic import TypeAdapter, ValidationError, model_validator

from engine.config.documents import merge
from engine.config.parts import Part
from engine.config.types import Settings

_NEWER_KEYS: set[str] = set()


class Extensible(Settings):
    """A group of a policy's settings. A class that adds a key of Treadle's lists it in `newer_keys`.

    A subclass has such a key for a purpose of its own if it gives it a default or a value that Treadle's cannot have.
    """

    newer_keys: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _NEWER_KEYS.update(cls.newer_keys)

    @property
    def built_in(self) -> Self:
        """As Treadle's code reads them: with its default for each key that the algorithm has made its own."""
        taken = {name: kind for name, kind in declarers(type(self)).items() if is_own_key(self, name)}
        defaults = {name: kind.model_fields[name].default for name, kind in taken.items()}
        return self.model_copy(update=defaults) if defaults else self

    @model_validator(mode="before")
    @classmethod
    def _groups_keep_their_defaults(cls, given: object) -> object:
        """Setting one key of a group would otherwise lose those that its default was given, as in `Model(norm=...)`."""
        if not isinstance(given, Mapping):
            return given
        defaults = {name: field.default for name, field in cls.model_fields.items() if name in given}
        groups = {
            name: each for name, each in defaults.items() if isinstance(each, Settings) and not isinstance(each, Part)
        }
        return merge({name: each.model_dump(exclude_unset=True) for name, each in groups.items()}, given)


def declarers(settings: type[Settings]) -> dict[str, type[Settings]]:
    """Each newer key of Treadle's that this class has, with the class that added it."""
    bases = [base for base in settings.__mro__ if issubclass(base, Settings)]
    return {name: base for base in bases for name in vars(base).get("newer_keys", ())}


def means_another_thing(settings: type[Settings], name: str, value: object) -> bool:
    """Whether this is a newer key, with a value that Treadle's cannot have."""
    if (declarer := declarers(settings).get(name)) is None:
        return False
    try:
        TypeAdapter(declarer.model_fields[name].rebuild_annotation()).validate_python(value)
    except ValidationError:
        return True
    return False


def is_own_key(group: Settings, name: str) -> bool:
    """Whether the algorithm has a setting of its own, by the name of one of Treadle's newer ones."""
    kind = type(group)
    if name not in _NEWER_KEYS or name not in kind.model_fields:
        return False
    if (declarer := declarers(kind).get(name)) is None:
        return True
    field, usual = kind.model_fields[name], declarer.model_fields[name]
    if field.annotation == usual.annotation and field.metadata == usual.metadata:
        return False
    return any(means_another_thing(kind, name, value) for value in (field.default, getattr(group, name)))
