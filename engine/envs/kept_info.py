"""A step's `info` as a row of bytes, so that it can be a column whatever keys and types it has.

The bytes are JSON and not a pickle, since replay is saved, and opening a run folder must run no code.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import numpy as np

from engine.errors import ConfigError

INFO = "env_info"  # the column
_PLAIN = (type(None), bool, int, float, str)
_text_of = json.JSONEncoder(separators=(",", ":")).encode


class InfoPacker:
    """Holds the latest info of each of `count` environments, in `size` bytes each.

    Where an info is too large, the `wanted` keys come first, and then the smaller values.
    """

    def __init__(self, count: int, size: int, wanted: Collection[object], setting: str) -> None:
        self.rows = np.zeros((count, size), np.uint8)
        self._size, self._wanted, self._setting = size, wanted, setting

    def on_step(self, index: int, info: Mapping[Any, Any]) -> None:
        entries = {key: self._entry(key, value) for key, value in info.items()}
        while len(text := f"[{','.join(entries.values())}]") > self._size:
            spare = [key for key in entries if key not in self._wanted and entries[key] != _name_alone(key)]
            if not spare:
                raise ConfigError(f"A step's info needs {len(text)} bytes or more in replay. Raise {self._setting}.")
            largest = max(spare, key=lambda key: len(entries[key]))
            entries[largest] = _name_alone(largest)
        self.rows[index] = np.frombuffer(text.encode().ljust(self._size, b"\0"), np.uint8)

    def _entry(self, key: object, value: object) -> str:
        is_large = isinstance(value, np.ndarray) and value.nbytes > self._size and key not in self._wanted
        try:
            return _name_alone(key) if is_large else _text_of([_encoded(key), _encoded(value)])
        except TypeError:
            return _name_alone(key)


class LeftOutError(Exception):
    """The step's info had this key, but its value was too large, or of a type that cannot be kept."""


def unpacked_info(row: np.ndarray) -> dict[Any, Any]:
    """A row of zeros is an empty info."""
    entries = json.loads(row.tobytes().rstrip(b"\0") or b"[]")
    info = {_decoded(entry[0]): _decoded(entry[1]) for entry in entries if len(entry) == 2}
    return info if len(info) == len(entries) else _PartialInfo(info, [each[0] for each in entries if len(each) == 1])


class _PartialInfo(dict[Any, Any]):
    """It will not pretend that the keys which were left out were never there."""

    def __init__(self, kept: Mapping[Any, Any], left_out: Collection[str]) -> None:
        super().__init__(kept)
        self._left_out = left_out

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or str(key) in self._left_out

    def __missing__(self, key: object) -> NoReturn:
        raise (LeftOutError if key in self else KeyError)(key)

    def get(self, key: object, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is that method)


def _name_alone(key: object) -> str:
    return _text_of([str(key)])


def _encoded(value: object) -> object:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        return ["array", value.dtype.str, value.shape, b64encode(value.tobytes()).decode()]
    if isinstance(value, Mapping):
        return ["dict", *([_encoded(key), _encoded(inner)] for key, inner in value.items())]
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return [type(value).__name__, *map(_encoded, value)]
    raise TypeError(type(value))


def _decoded(value: Any) -> Any:
    if type(value) is not list:
        return value
    kind, *parts = value
    if kind == "array":
        dtype, shape, data = parts
        return np.frombuffer(b64decode(data), dtype).reshape(shape).copy()[()]
    if kind == "dict":
        return {_decoded(key): _decoded(inner) for key, inner in parts}
    return (tuple if kind == "tuple" else list)(map(_decoded, parts))
