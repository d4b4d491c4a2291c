"""The Python state that a user's code reads and changes. Compiled code repeats tensor operations, and none of that.

The state of a function is whatever the names in its code lead to: from its globals, its closure and its arguments.
"""

import gc
import sys
from collections import UserDict, UserList
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from io import IOBase
from numbers import Real
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from engine.compiler.module_parts import ModuleParts
from engine.compiler.slots import (
    MISSING,
    NUMBERS,
    AttributeNames,
    Slot,
    attribute_slot,
    attributes_among,
    contents_slot,
    generator_slot,
    item_slot,
    items_of,
)
from engine.compiler.user_code import (
    CONTAINERS,
    cells_of,
    is_users,
    is_users_frame,
    line_of,
    names_in,
    reachable_from,
    with_line,
)

_SET_IN_EACH_CALL = {"training"}
_READ_ALL = {"items", "keys", "values"}
_MOST_READS = 200_000  # of slots, line by line. After those a change is still found, but not its line


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def has_changed(name: str) -> str:
    return f"it reads `{name}`, which has changed, and compiled code would keep the old value"


class PythonState:
    """Of the user's code that `function` runs within `watching()`. It also watches the parts of any module."""

    def __init__(self, function: object) -> None:
        lasting = reachable_from(function)
        functions = [each for each in lasting.values() if type(each) is FunctionType]
        self._functions = [each for each in functions if is_users(each.__globals__.get("__name__"))]
        self._lasting = lasting if self._functions else {}
        self._modules = [each for each in lasting.values() if issubclass(type(each), nn.Module)]
        self._parts = ModuleParts((), for_removals=False)
        self._iterator: str | None = None  # the name of one whose position can neither be read nor put back
        self._slots: dict[tuple[int, str], Slot] = {}
        self._guarded: list[Slot] = []
        self._names = {"rng"}  # our own methods draw from it, for code that never names it
        self._roots: dict[int, tuple[str, Any]] = {}
        self._entered: set[CodeType] = set()
        self._line: str | None = None  # the latest to have run
        self._culprit: str | None = None
        self._followed: set[int] = set()
        self._reads_left, self._in_operation = 0, False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Afterwards `side_effect` says what the code inside has changed."""
        for slot in self._slots.values():
            slot.value = slot.read()
        self._line, self._culprit, self._reads_left, self._in_operation = None, None, _MOST_READS, False
        self._follow_roots()
        with self._tracing() if self._functions else nullcontext():
            yield
        self._guarded = [slot for slot in self._slots.values() if slot.is_read]
        self._parts = ModuleParts(self._modules, for_removals=self.ran_users_code())

    def ran_users_code(self) -> bool:
        return bool(self._entered)

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        tracer = sys.gettrace()
        with no_garbage_collection():  # whose callbacks and finalisers would be taken for the function's own code
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(tracer)

    def side_effect(self) -> str | None:
        if (slot := next(self._changed(), None)) is None:
            return self._iterator and f"it uses the iterator `{self._iterator}`, which compiled code would not advance"
        does = "draws from" if slot.is_generator else "changes"
        return with_line(
            f"it {does} `{slot.changed_name()}`, which compiled code would not", self._culprit or self._line
        )

    def changed_since(self) -> str | None:
        """What the user's code reads that is no longer as it was in `watching()`, if anything."""
        for slot in self._guarded:
            if slot.has_changed():
                return has_changed(slot.name)
        if (module := self._parts.changed()) is not None:
            return f"its {type(module).__name__} has gained, lost or replaced a layer, a weight, a buffer or a hook"
        return None

    def numbers_read(self) -> set[tuple[str, str]]:
        """The name and value of each number that it read. Unlike objects, they can be compared in another process."""
        numbers = (slot for slot in self._guarded if isinstance(slot.value, Real))
        return {(slot.name, repr(float(slot.value))) for slot in numbers}

    def undo(self) -> None:
        """Take back what was changed in `watching()`."""
        for slot in list(self._changed()):
            with suppress(AttributeError):  # a property follows from what it reads
                slot.write(slot.value)

    def _changed(self) -> Iterator[Slot]:
        return (slot for slot in list(self._slots.values()) if slot.has_changed())

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._in_operation:
            return None
        if frame.f_code.co_name == "__torch_dispatch__":  # what lies below that is the operation's own work
            self._in_operation, frame.f_trace_lines = True, False
            return self._on_operations_end
        if not is_users_frame(frame):
            return None
        if frame.f_code not in self._entered:
            self._entered.add(frame.f_code)
            self._add_variables(frame)
            self._follow_roots()
        for name, value in frame.f_locals.items():
            if id(value) in self._lasting and id(value) not in self._followed:
                root = self._roots[id(value)] = type(value).__name__ if name == "self" else name, value
                self._follow(*root, self._followed)
        return self._on_line

    def _on_operations_end(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._in_operation = event != "return"
        return self._on_operations_end

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._culprit is None and self._reads_left > 0:
            self._reads_left -= len(self._slots)
            if next(self._changed(), None) is not None:
                self._culprit = self._line
        self._line = line_of(frame)
        return self._on_line

    def _follow_roots(self) -> None:
        self._followed = set()
        for name, value in list(self._roots.values()):
            self._follow(name, value, self._followed)

    def _add_variables(self, frame: FrameType) -> None:
        """The globals that a frame's code names, and the variables of its closures."""
        names, space = names_in(frame.f_code) - _SET_IN_EACH_CALL, frame.f_globals
        self._names |= names
        slots = [self._add(space, name, item_slot(name, space, name)) for name in names & space.keys()]
        for function in self._functions:
            for name, cell in cells_of(function).items() if function.__code__ is frame.f_code else ():
                slots.append(self._add(cell, "", attribute_slot(name, cell, "cell_contents")))
        self._roots.update({id(slot.value): (slot.name, slot.value) for slot in slots})

    def _add(self, owner: object, key: str, slot: Slot) -> Slot:
        if (id(owner), key) not in self._slots:
            slot.value = slot.read()
        return self._slots.setdefault((id(owner), key), slot)

    def _follow(self, name: str, thing: Any, seen: set[int]) -> None:
        if id(thing) in seen or thing is None or thing is MISSING or isinstance(thing, (Tensor, *NUMBERS)):
            return
        seen.add(id(thing))
        if (generator := generator_slot(name, thing)) is not None:
            self._add(thing, "", generator).is_read = False
        elif isinstance(thing, (dict, np.ndarray, *CONTAINERS)):
            self._follow_container(name, thing, seen)
        elif isinstance(thing, UserDict | UserList):
            self._follow(name, thing.data, seen)
        elif isinstance(thing, Iterator) and not is_users(type(thing).__module__):
            if "next" in self._names and not isinstance(thing, IOBase):
                self._iterator = name
        elif thing is np:
            self._follow(f"{name}.random", np.random, seen)
        elif not isinstance(thing, ModuleType | type) or is_users(getattr(thing, "__module__", thing.__name__)):
            self._add(thing, "", AttributeNames(name, thing))
            for attribute in attributes_among(self._names, thing):
                slot = self._add(thing, attribute, attribute_slot(f"{name}.{attribute}", thing, attribute))
                self._follow(slot.name, slot.value, seen)

    def _follow_container(self, name: str, container: Any, seen: set[int]) -> None:
        """Of a dict whose keys the code names, it reads just those."""
        keys = self._names & container.keys() if isinstance(container, dict) and not self._names & _READ_ALL else set()
        self._add(container, "", contents_slot(name, container)).is_read = not keys
        for key in keys:
            self._add(container, f"[{key}]", item_slot(f"{name}[{key!r}]", container, key))
        for key, item in [(key, container[key]) for key in keys] or items_of(container):
            self._follow(f"{name}[{key!r}]", item, seen)
