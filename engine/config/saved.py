"""Holding a run's `config.yaml` against the copy in its checkpoint."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Difference(NamedTuple):
    key: str
    saved: object
    found: object = None
    is_missing: bool = False

    def __str__(self) -> str:
        return f"{self.key} (was {self.saved!r}, is {'missing' if self.is_missing else repr(self.found)})"


def differences(saved: object, found: object, path: str = "") -> Iterator[Difference]:
    """Each saved setting that `found` lacks or has otherwise."""
    if isinstance(saved, Mapping) and saved and isinstance(found, Mapping):
        for name, value in saved.items():
            key = f"{path}.{name}".lstrip(".")
            if name in found or (isinstance(value, Mapping) and value):
                yield from differences(value, found.get(name, {}), key)
            else:
                yield Difference(key, value, is_missing=True)
    elif saved != found:
        yield Difference(path, saved, found)
