"""Running a list of stages once, and timing each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from types import FunctionType, GeneratorType, MethodType
from typing import Any

from engine.errors import WiringError
from engine.runner.context import Context
from engine.runner.declaration import Middleware, Void, name_of
from engine.runner.roles import Role

_ENDED = object()
_STAGE_LIKE = (FunctionType, MethodType, partial, Void)  # a stage that returns one of these is really a factory


@dataclass
class Slot:
    """One stage's place in a pipeline: what wiring found out about it, and the time it took."""

    middleware: Middleware
    name: str
    roles: frozenset[Role] = frozenset()
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    declared: bool = False
    active: bool = True
    calls: int = 0
    seconds: float = 0.0

    @property
    def inner(self) -> "Pipeline | None":
        """The stages that this one runs itself, if it is a loop."""
        inner = getattr(self.middleware, "pipeline", None)
        return inner if isinstance(inner, Pipeline) else None


class Pipeline:
    """Calls stages in order, then resumes those that yielded, last first."""

    def __init__(self, stages: Iterable[Middleware] = ()) -> None:
        self.slots: list[Slot] = []
        for middleware in stages:
            self.add(middleware)

    def add(self, middleware: Middleware) -> None:
        self.slots.append(Slot(middleware, name_of(middleware), active=not isinstance(middleware, Void)))

    def walk(self, depth: int = 0) -> Iterator[tuple[int, Slot]]:
        """Every slot with its depth, those inside loops too."""
        for slot in self.slots:
            yield depth, slot
            if slot.inner is not None:
                yield from slot.inner.walk(depth + 1)

    def notify(self, hook: str, ctx: Context) -> None:
        """Call the method `hook` of each running stage that has one, inside loops too."""
        for _, slot in self.walk():
            if slot.active and (method := getattr(slot.middleware, hook, None)):
                start = perf_counter()
                method(ctx)
                slot.seconds += perf_counter() - start

    def listeners(self, event: str, sender: Middleware) -> list[Middleware]:
        """The method `event` of each running stage that works on the same data as `sender`."""
        places = list(self._with_parts(None))
        own = next((part for part, slot in places if slot.middleware is sender), None)
        running = [slot.middleware for part, slot in places if slot.active and part == own]
        return [getattr(each, event) for each in running if hasattr(each, event)]

    def _with_parts(self, part: str | None) -> Iterator[tuple[str | None, Slot]]:
        """A container that gives its stages one part of the data has that part's name as `part`."""
        for slot in self.slots:
            yield part, slot
            if slot.inner is not None:
                yield from slot.inner._with_parts(getattr(slot.middleware, "part", part))

    def __call__(self, ctx: Context) -> None:
        suspended: list[tuple[Slot, Any]] = []
        error: BaseException | None = None
        start = perf_counter()
        try:
            for slot in self.slots:
                if not slot.active:
                    continue
                result = slot.middleware(ctx)
                if type(result) is GeneratorType:
                    if next(result, _ENDED) is not _ENDED:
                        suspended.append((slot, result))
                elif result is not None and isinstance(result, _STAGE_LIKE):
                    raise uncalled_factory(slot.name)
                now = perf_counter()
                slot.seconds += now - start
                slot.calls += 1
                start = now
        except BaseException as raised:
            error = raised
        while suspended:
            slot, generator = suspended.pop()
            error = _resume(slot.name, generator, error)
            now = perf_counter()
            slot.seconds += now - start
            start = now
        if error is not None:
            raise error


def uncalled_factory(name: str) -> WiringError:
    return WiringError(
        f"{name} makes a stage but is not one itself. Call it: use {name}(...) in place of {name}.", name
    )


def _resume(name: str, generator: Any, error: BaseException | None) -> BaseException | None:
    """Run the part after `yield`, raising `error` there. Returns the error that is still unhandled."""
    try:
        if error is not None:
            generator.throw(error)
        elif next(generator, _ENDED) is _ENDED:
            return None
        generator.close()
    except StopIteration:
        return None
    except BaseException as raised:
        return raised
    return WiringError(f"{name} yielded twice. A stage may yield once, to let the later stages run.", name)
