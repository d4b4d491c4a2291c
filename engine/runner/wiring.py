"""The check, before the first step, that each stage will find what it reads."""

import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from engine.config.schema import RunSettings
from engine.errors import WiringError, did_you_mean
from engine.runner.context import COUNTERS
from engine.runner.declaration import Middleware, Void, declaration_of
from engine.runner.pipeline import Pipeline, Slot, uncalled_factory
from engine.runner.placement import lead_roles
from engine.runner.roles import Role


@dataclass
class Field:
    """What is known of a context field at one point in the pipeline."""

    writer: str
    roles: frozenset[Role]
    marks: dict[str, str] = field(default_factory=dict)  # what was done to the data, and by which stage
    certain: bool = True  # false once an undeclared stage may have changed it
    exchanged: bool = False
    used: bool = False  # a later stage has read it, or may have
    readers: set[Role] = field(default_factory=set)  # the roles of those stages


class Wiring:
    """Follows the fields through a pipeline. A stage's `wire` function adds its own rules through these methods."""

    def __init__(self, given: Iterable[str], roles: Collection[Role], connected: bool, run: RunSettings) -> None:
        self.fields: dict[str, Field] = {}
        self.notes: dict[str, str] = {}  # facts about the pipeline so far, and the stage behind each
        self.after_undeclared = False
        self.connected = connected
        self.split = connected or (bool(roles) and set(roles) != set(Role))
        self.run = run
        self.exchanges: list[Any] = []  # what each exchanger so far has found
        self.slot: Slot
        self.slots: list[Slot] = []  # so far
        self._given = {*given, *COUNTERS}
        self._roles = roles
        self._last_checks: list[tuple[Slot, Callable[[], None]]] = []
        self._parts: dict[str, Wiring] = {}

    def check(self, pipeline: Pipeline) -> None:
        self.visit(pipeline)
        self._finish()
        if self.run.collectors and not self.exchanges:
            raise WiringError("Nothing would reach the learner. Put a ContextExchanger() after the collector.")

    def visit(self, pipeline: Pipeline) -> None:
        for slot in pipeline.slots:
            self.slot = slot
            self.slots.append(slot)
            _check_callable(slot.middleware, slot.name)
            self._place(slot)
            if self._roles and slot.roles and slot.roles.isdisjoint(self._roles):
                slot.active = False
            if on_wired := getattr(slot.middleware, "on_wired", None):
                on_wired(slot)

    def part(self, name: str) -> "Wiring":
        """The wiring of the stages that work on one part of the data. Its fields and notes are its own."""
        if name not in self._parts:
            self._parts[name] = Wiring(self._given, self._roles, self.connected, self.run)
            self.at_end(self._parts[name]._finish)
        part = self._parts[name]
        part.notes.update(self.notes)
        part.after_undeclared |= self.after_undeclared
        return part

    def _finish(self) -> None:
        for self.slot, last_check in self._last_checks:  # noqa: B020 (`refuse` names the current slot)
            last_check()

    def _place(self, slot: Slot) -> None:
        declaration = declaration_of(slot.middleware)
        if declaration is None:
            self.after_undeclared = True
            for known in self.fields.values():
                known.certain, known.used = False, True
                known.readers.add(Role.LEARNER)
            return
        slot.declared, slot.roles, slot.reads, slot.writes = True, declaration.roles, [], []
        for name in declaration.reads:
            self.read(name)
        for name in declaration.writes:
            if name in declaration.reads:
                self.edit(name)
            else:
                self.write(name).certain = declaration.wire is not None
        if declaration.wire is not None:
            declaration.wire(self, declaration.arguments)

    def apart(self, some: Collection[Role], others: Collection[Role]) -> bool:
        """Whether no process has one of `some` roles and one of the `others`."""
        if not (self.split and some and others):
            return False
        with_learner = lead_roles(self.run) if self.run.processes > 1 else set()
        if self.run.learners > 1:
            with_learner.discard(Role.COLLECTOR)  # only the lead collects
        return set(some).isdisjoint(others) and (with_learner.isdisjoint(some) or with_learner.isdisjoint(others))

    def is_given(self, name: str) -> bool:
        """Whether the context had this field before any stage ran."""
        return name in self._given

    def read(self, name: str, fix: str | None = None) -> Field:
        if name not in self.slot.reads:
            self.slot.reads.append(name)
        known = self.fields.get(name)
        if known is None:
            if not (self.after_undeclared or self.is_given(name)):
                fix = fix or f"Put a stage that writes it earlier.{did_you_mean(name, self.fields)}"
                self.refuse(f"reads ctx.{name}, which no earlier stage writes", fix)
            return Field("an earlier stage", frozenset(), certain=False)
        known.used = True
        known.readers.update(self.slot.roles or [Role.LEARNER])
        arrives = known.exchanged or name in COUNTERS
        arrives |= known.roles == {Role.EVALUATOR} and Role.LEARNER in self.slot.roles  # it comes with the reports
        if self.apart(known.roles, self.slot.roles) and not arrives:
            self.refuse(
                f"runs as {_either(self.slot.roles)} and reads ctx.{name}, which {known.writer} writes as "
                f"{_either(known.roles)}",
                "Put a ContextExchanger() between them, and leave the field among those it sends.",
            )
        return known

    def write(self, name: str, *marks: str, source: Field | None = None) -> Field:
        """The stage puts new data in a field, made from `source` if that is given."""
        if name not in self.slot.writes:
            self.slot.writes.append(name)
        written = self.fields[name] = Field(self.slot.name, self.slot.roles)
        if source is not None:
            written.marks, written.certain = dict(source.marks), source.certain
        written.marks.update(dict.fromkeys(marks, self.slot.name))
        return written

    def edit(self, name: str, *marks: str) -> Field:
        """The stage changes the data that a field holds."""
        return self.write(name, *marks, source=self.read(name))

    def at_end(self, check: Callable[[], None]) -> None:
        """Run a rule once the whole pipeline is known."""
        self._last_checks.append((self.slot, check))

    def refuse(self, problem: str, fix: str) -> NoReturn:
        raise WiringError(f"{self.slot.name} {problem}. {fix}")


def _either(roles: Iterable[Role]) -> str:
    return " or ".join(sorted(roles))


def _check_callable(middleware: Middleware, name: str) -> None:
    if isinstance(middleware, Void):
        return
    if not callable(middleware):
        raise WiringError(f"{middleware!r} is not a stage. A stage is a callable that takes the context.")
    if inspect.isclass(middleware) or "__stage_factory__" in getattr(middleware, "__dict__", ()):
        raise uncalled_factory(name)
    if any(map(inspect.iscoroutinefunction, (middleware, middleware.__call__))):  # type: ignore[operator]
        raise WiringError(f"{name} is async, and stages are not awaited. Make it a plain function or a generator.")
    if inspect.isbuiltin(middleware):
        return
    signature = inspect.signature(middleware)
    try:
        signature.bind(None)
    except TypeError:
        raise WiringError(
            f"{name}{signature} cannot be called with the context alone. If it makes a stage, use {name}(...)."
        ) from None
    first = next(iter(signature.parameters.values()))
    if first.name in ("cfg", "config") or (first.default is not first.empty and first.name not in ("ctx", "context")):
        raise uncalled_factory(name)
