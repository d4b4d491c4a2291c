"""The check, before the first step, that each stage will find what it reads."""

import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

from engine.config.schema import RunSettings
from engine.errors import WiringError, did_you_mean
from engine.runner.context import COUNTERS
from engine.runner.contract import follow
from engine.runner.declaration import Middleware, Void, declaration_of
from engine.runner.fields import FRESH_FIELDS, Field
from engine.runner.marks import ANY_DATA, FRESH_DATA, Mark
from engine.runner.pipeline import Pipeline, Slot, uncalled_factory
from engine.runner.placement import lead_roles
from engine.runner.roles import Role

_WHERE_FROM = {
    "trajectories": "Put a StepCollector or an EpisodeCollector earlier.",
    "train_data": "Put postprocessor(cfg, policy) before it, or a sampler such as replay_sampler(cfg, buffer_).",
    "train_output": "Put it after the trainer.",
    "gradients": "Put gradient_worker(policy) before it.",
}


class Wiring:
    """Follows the fields through a pipeline. A stage's `wire` function may add rules through these methods."""

    def __init__(self, given: Iterable[str], roles: Collection[Role], connected: bool, run: RunSettings) -> None:
        self.fields: dict[str, Field] = {}
        self.notes: dict[str, str] = {}  # facts about the pipeline so far, and the stage behind each
        self.after_undeclared = False
        self.connected = connected
        self.split = connected or (bool(roles) and set(roles) != set(Role))
        self.run = run
        self.exchanges: list[Any] = []  # what each exchanger so far has found
        self.trained: Field | None = None  # the batch that was last trained on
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
        self.notes[note_of(declaration.name)] = slot.name
        follow(self, declaration)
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

    def field_named(self, name: str) -> str | None:
        """The field that a declared name stands for here. None if an undeclared stage leaves that open."""
        if name == ANY_DATA:
            has_fresh = not self.fields.keys().isdisjoint(FRESH_FIELDS)
            if "train_data" in self.fields or (self.after_undeclared and Mark.STORED in self.notes):
                return "train_data"
            if not has_fresh and self.after_undeclared:
                return None
            return "train_data" if not has_fresh and self.is_given("train_data") else self.fresh_field()
        return self.fresh_field() if name == FRESH_DATA else name

    def fresh_field(self) -> str:
        """The field that the collector before this stage writes, which the stage hereby reads."""
        name = "episodes" if "episodes" in self.fields else "trajectories"
        if Mark.BY_POLICY in self.read(name).marks:
            self.refuse(f"gets several policies' data in ctx.{name}", "Put it in for_policy(policies, name, ...).")
        return name

    def read(self, name: str, fix: str | None = None) -> Field:
        if name not in self.slot.reads:
            self.slot.reads.append(name)
        known = self.fields.get(name)
        if known is None:
            if not (self.after_undeclared or self.is_given(name)):
                usual = f"Put a stage that writes it earlier.{did_you_mean(name, self.fields)}"
                fix = fix or _WHERE_FROM.get(name, usual)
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
        if name == "episodes":
            written.marks.pop(Mark.FRAGMENTS, None)
        written.marks.update(dict.fromkeys(marks, self.slot.name))
        return written

    def edit(self, name: str, *marks: str) -> Field:
        """The stage changes the data that a field holds."""
        return self.write(name, *marks, source=self.read(name))

    def at_end(self, check: Callable[[], None]) -> None:
        """Run a rule once the whole pipeline is known."""
        self._last_checks.append((self.slot, check))

    def refuse(self, problem: str, fix: str, misplaced: str | None = None) -> NoReturn:
        """The message begins with the current stage. `misplaced` is the one that the fix moves, if that is another."""
        raise WiringError(f"{self.slot.name} {problem}. {fix}", misplaced or self.slot.name)


def note_of(factory_name: str) -> str:
    """The key of the note that a pipeline has a stage from this factory, whatever a config calls it."""
    return f"has {factory_name}"


def _either(roles: Iterable[Role]) -> str:
    return " or ".join(sorted(roles))


def _check_callable(middleware: Middleware, name: str) -> None:
    if isinstance(middleware, Void):
        return
    if not callable(middleware):
        raise WiringError(f"{middleware!r} is not a stage. A stage is a callable that takes the context.", name)
    if inspect.isclass(middleware) or "__stage_factory__" in getattr(middleware, "__dict__", ()):
        raise uncalled_factory(name)
    if any(map(inspect.iscoroutinefunction, (middleware, middleware.__call__))):  # type: ignore[operator]
        raise WiringError(
            f"{name} is async, and stages are not awaited. Make it a plain function or a generator.", name
        )
    if inspect.isbuiltin(middleware):
        return
    signature = inspect.signature(middleware)
    try:
        signature.bind(None)
    except TypeError:
        raise WiringError(
            f"{name}{signature} cannot be called with the context alone. If it makes a stage, use {name}(...).", name
        ) from None
    first = next(iter(signature.parameters.values()))
    if first.name in ("cfg", "config") or (first.default is not first.empty and first.name not in ("ctx", "context")):
        raise uncalled_factory(name)
