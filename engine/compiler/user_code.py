"""Telling a user's code from Treadle's and its libraries', and finding it among the objects that a function uses."""

import sys
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from engine.config.trust import PACKAGES

CONTAINERS = (list, tuple, set, frozenset, deque)
MOST_ITEMS = 1_000  # of one container. A longer one is data, and is not looked into
_MOST_OBJECTS = 100_000
_LIBRARIES = {"torch", "numpy", "gymnasium", "pydantic", "typing_extensions", *sys.stdlib_module_names}
_RUNNERS = ("engine.compiler.graph", "engine.compiler.checked_program")


def is_users(module: str | None) -> bool:
    package = (module or "builtins").partition(".")[0]
    return package not in _LIBRARIES and package not in PACKAGES and not package.startswith("namedtuple_")


def is_users_frame(frame: FrameType) -> bool:
    return is_users(frame.f_globals.get("__name__"))


def line_of(frame: FrameType) -> str:
    return f"line {frame.f_lineno} of {Path(frame.f_code.co_filename).name}"


def users_line(frames: Iterable[FrameType] | None = None) -> str | None:
    """The user's innermost line, within the function that is being compiled. `frames` go outwards."""
    for frame in (frame for frame, _ in traceback.walk_stack(sys._getframe())) if frames is None else frames:
        if frame.f_globals.get("__name__") in _RUNNERS:
            break
        if is_users_frame(frame):
            return line_of(frame)
    return None


def with_line(message: str, line: str | None) -> str:
    return f"{message} ({line})" if line else message


def names_in(code: CodeType) -> set[str]:
    """Every global, attribute and string that the code mentions, in its inner functions too."""
    inner = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}.union(*inner)


def reachable_from(root: object) -> dict[int, Any]:
    """By id, the objects that `root` leads to, which therefore outlast a call of it."""
    found, waiting = dict[int, Any](), deque([root])
    while waiting and len(found) < _MOST_OBJECTS:
        thing = waiting.popleft()
        if id(thing) not in found and type(thing) not in (int, float, str, bool):
            found[id(thing)] = thing
            waiting += _held_by(thing)
    return found


def cells_of(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _held_by(thing: Any) -> Iterator[Any]:
    kind = type(thing)
    if issubclass(kind, (dict, *CONTAINERS)):
        yield from islice(thing.values() if issubclass(kind, dict) else thing, MOST_ITEMS)
    elif kind is FunctionType:
        yield from _held_by_function(thing)
    elif kind is MethodType:
        yield from (thing.__func__, thing.__self__)
    elif kind is partial:
        yield from (thing.func, thing.args, thing.keywords)
    elif kind in (staticmethod, classmethod, property):
        yield thing.fget if kind is property else thing.__func__
    elif issubclass(kind, type):
        members = (member for each in thing.__mro__ if _is_looked_into(each) for member in vars(each).items())
        yield from (value for name, value in members if not name.startswith("__pydantic"))  # those are vast schemas
    elif issubclass(kind, Tensor):
        yield getattr(thing, "_backward_hooks", None)
    elif not issubclass(kind, ModuleType) and (issubclass(kind, nn.Module) or _is_looked_into(kind)):
        yield from (kind, getattr(thing, "__dict__", None))


def _held_by_function(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents
    if is_users(function.__globals__.get("__name__")):
        yield from (function.__defaults__, function.__kwdefaults__)
        names = names_in(function.__code__)
        for value in _named(function.__globals__, names):
            yield value
            if isinstance(value, ModuleType) and is_users(value.__name__):
                yield from _named(vars(value), names)


def _named(space: Mapping[str, Any], names: set[str]) -> list[Any]:
    return [space[name] for name in names if name in space]


def _is_looked_into(kind: type) -> bool:
    """A class that `type(...)` makes from an abstract one takes `abc` for its module."""
    return kind.__module__ == "abc" or str(kind.__module__).partition(".")[0] not in _LIBRARIES
