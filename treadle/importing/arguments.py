"""Stable-Baselines3's arguments, read one at a time, so that those which nothing read can be listed."""

import math
from collections.abc import Mapping
from contextlib import suppress

from engine.errors import ConfigError
from treadle.importing.literals import literal
from treadle.importing.report import Report

Settings = dict[str, object]  # Treadle's, by dotted key


class Arguments:
    def __init__(self, values: Mapping[str, object], report: Report, prefix: str = "") -> None:
        self.report, self._values, self._prefix = report, dict(values), prefix
        self._read: set[str] = set()
        self._groups: dict[str, Arguments] = {}

    def names(self) -> list[str]:
        return list(self._values)

    def get(self, name: str, default: object = None) -> object:
        self._read.add(name)
        return default if self._values.get(name) is None else self._values[name]

    def number(self, name: str, default: float) -> float:
        value = self.get(name, default)
        if (number := as_number(value)) is None:
            raise self.wrong(name, "a number")
        return number

    def optional_number(self, name: str) -> float | None:
        return None if self.get(name) is None else self.number(name, 0)

    def count(self, name: str, default: int, least: int = 1) -> int:
        if (number := self.number(name, default)) % 1 or number < least:
            raise self.wrong(name, f"a whole number, {least} or more")
        return int(number)

    def flag(self, name: str, default: bool) -> bool:
        if not isinstance(value := self.get(name, default), bool):
            raise self.wrong(name, "true or false")
        return value

    def group(self, name: str) -> "Arguments":
        """Those in a mapping, which may be written as Python text."""
        if name not in self._groups:
            value = self.get(name, {})
            if not isinstance(value := literal(value) if isinstance(value, str) else value, Mapping):
                raise self.wrong(name, "a mapping, or text such as dict(name=value), with nothing to evaluate")
            self._groups[name] = Arguments(value, self.report, f"{self._prefix}{name}.")
        return self._groups[name]

    def lacks(self, name: str, advice: str = "") -> None:
        self.report.lacks(f"{self._prefix}{name}", self.get(name), advice)

    def only(self, name: str, usual: object, advice: str = "") -> None:
        """For an argument of which Treadle has this one value."""
        if self.get(name, usual) != usual:
            self.lacks(name, advice)

    def list_unread(self) -> None:
        for name in [name for name, value in self._values.items() if name not in self._read and value is not None]:
            self.lacks(name)
        for group in self._groups.values():
            group.list_unread()

    def wrong(self, name: str, wanted: str) -> ConfigError:
        hint = " In YAML, Python's None is written null." if self.get(name) == "None" else ""
        return ConfigError(f"{self._prefix}{name} should be {wanted} (got {self.get(name)!r}).{hint}")


def as_number(value: object) -> float | None:
    """A finite number, which may be written as text."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value) if math.isfinite(float(value)) else None
    return None
