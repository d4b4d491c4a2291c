"""Pieces of Python state that can be compared with what they were, and put back.

A slot is a global, a closure's variable, an attribute, a container's contents or a generator's position.
"""

import inspect
import random
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import is_
from typing import Any

import numpy as np
from torch import nn

from engine.compiler.user_code import MOST_ITEMS, is_users

MISSING: Any = object()
NUMBERS = (int, float, str, bytes, np.generic)
_LARGEST_ARRAY = 1 << 16


@dataclass
class Slot:
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    value: Any = None
    is_generator: bool = False
    is_read: bool = True  # false if others may change it freely, and only the code itself must not

    def has_changed(self) -> bool:
        now = self.read()
        return now is not self.value and not _same(now, self.value)

    def changed_name(self) -> str:
        return self.name


class AttributeNames(Slot):
    """Which attributes an object has."""

    def __init__(self, name: str, thing: Any) -> None:
        super().__init__(name, partial(_own_attributes, thing), partial(_drop_other_attributes, thing), is_read=False)

    def changed_name(self) -> str:
        return f"{self.name}.{min(set(self.read()) ^ set(self.value), default='')}"


def contents_slot(name: str, container: Any) -> Slot:
    return Slot(name, partial(_contents, container), partial(_refill, container))


def attributes_among(names: set[str], thing: Any) -> list[str]:
    """Those under which the object holds a value. Reading them runs no code of a user's."""
    present = names.intersection(_own_attributes(thing)) | names.intersection(dir(type(thing)))
    return [name for name in present if _is_state(thing, name)]


def _tables(thing: Any) -> list[Any]:
    registered = [thing._parameters, thing._buffers, thing._modules] if isinstance(thing, nn.Module) else []
    if isinstance(thing, type):
        return [vars(each) for each in thing.__mro__]
    with suppress(AttributeError):
        return [object.__getattribute__(thing, "__dict__"), *registered]
    return []


def _own_attributes(thing: Any) -> tuple[str, ...]:
    return tuple([name for table in _tables(thing) for name in table if name != "__warningregistry__"])


def _drop_other_attributes(thing: Any, kept: tuple[str, ...]) -> None:
    for name in set(_own_attributes(thing)) - set(kept):
        delattr(thing, name)


def _is_state(thing: Any, name: str) -> bool:
    found = inspect.getattr_static(thing, name, MISSING)
    if isinstance(found, property):
        unwatched = getattr(type(thing), "_unwatched_properties", None)  # a class that has this keeps state in the rest
        return unwatched is not None and name not in unwatched and not is_users(found.fget.__module__)
    is_held = found is MISSING or inspect.ismemberdescriptor(found) or not hasattr(type(found), "__get__")
    return is_held and not name.startswith("__")


def _attribute(thing: Any, name: str) -> Any:
    try:
        return object.__getattribute__(thing, name)
    except (AttributeError, ValueError):
        return next((table[name] for table in _tables(thing) if name in table), MISSING)


def _registered(attributes: dict[str, Any], table: str, name: str) -> Any:
    return attributes[name] if name in attributes else attributes[table].get(name, MISSING)


def attribute_slot(label: str, thing: Any, name: str) -> Slot:
    def write(value: Any) -> None:
        delattr(thing, name) if value is MISSING else setattr(thing, name, value)

    # Slots are read before every call, and `_attribute` finds a module's parts only after an exception.
    for table in ("_parameters", "_buffers", "_modules") if isinstance(thing, nn.Module) else ():
        if name in vars(thing)[table] and name not in vars(thing) and not hasattr(type(thing), name):
            return Slot(label, partial(_registered, vars(thing), table, name), write)
    return Slot(label, partial(_attribute, thing, name), write)


def item_slot(label: str, space: dict[str, Any], key: str) -> Slot:
    return Slot(label, partial(space.get, key, MISSING), partial(space.__setitem__, key))


def generator_slot(name: str, thing: Any) -> Slot | None:
    if isinstance(thing, np.random.Generator):
        bits = thing.bit_generator
        return Slot(name, lambda: bits.state, partial(setattr, bits, "state"), is_generator=True)
    if thing is np.random or isinstance(thing, np.random.RandomState):
        return Slot(name, partial(thing.get_state, legacy=False), thing.set_state, is_generator=True)
    if thing is random or type(thing) is random.Random:
        return Slot(name, thing.getstate, thing.setstate, is_generator=True)
    return None


def items_of(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, np.ndarray) or len(container) > MOST_ITEMS:
        return []
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _contents(container: Any) -> Any:
    """A copy to compare with and to put back; of a large one, just the size."""
    if isinstance(container, np.ndarray):
        return container.tobytes() if container.nbytes <= _LARGEST_ARRAY else container.size
    if len(container) > MOST_ITEMS:
        return len(container)
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(contents, bytes):
        container[...] = np.frombuffer(contents, container.dtype).reshape(container.shape)
    elif isinstance(contents, tuple):
        container.clear()
        keys, values = contents[: len(contents) // 2], contents[len(contents) // 2 :]
        if isinstance(container, dict):
            for key, value in zip(keys, values, strict=True):
                container[key] = value
        else:
            (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if type(one) is tuple:
        return len(one) == len(other) and (all(map(is_, one, other)) or all(map(_same, one, other)))
    if type(one) is dict:
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if type(one) is np.ndarray:
        return np.array_equal(one, other)
    return one is other or (isinstance(one, NUMBERS) and bool(one == other))
