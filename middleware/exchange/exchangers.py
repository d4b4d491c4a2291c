"""The places in a pipeline where data and weights cross between roles. In one process nothing has to cross."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.config.schema import RunSettings
from engine.data.batch import make_batch, to_arrays
from engine.data.transfers import copied
from engine.data.trees import copy_tree
from engine.distributed.driver import Driver, Report
from engine.distributed.peer import fields_of
from engine.distributed.worker import Worker
from engine.runner import rules
from engine.runner.context import COUNTERS, Context, peek, set_lazy
from engine.runner.coordinator import Shared, counters_of
from engine.runner.fields import Field
from engine.runner.marks import Mark
from engine.runner.pipeline import Slot
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import current_task, task
from engine.runner.wiring import Wiring
from middleware import flow
from middleware.exchange.merging import merge_field
from policies.core.contract import Policy
from policies.core.group import PolicyGroup

_NEEDS_LOCKSTEP = "needs data from its present weights"  # the note names the policy


@dataclass
class _Exchange:
    """The fields that an exchanger is the first to pass on."""

    slot: Slot
    fields: dict[str, Field]
    consumed: set[str]  # read before it, on their own side

    @property
    def collected(self) -> list[str]:
        """Those that a collector wrote and the learner reads."""
        return [n for n, each in self.fields.items() if Role.COLLECTOR in each.roles and Role.LEARNER in each.readers]


def _wire_context(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    given = arguments["fields"]
    named = [given] if isinstance(given, str) else list(given or ())
    exchange = _Exchange(wiring.slot, {}, {name for name, known in wiring.fields.items() if known.used})
    for name in dict.fromkeys([*(name for name in wiring.fields if name != "collect_kwargs"), *named]):
        known = wiring.read(name)
        if not known.exchanged and name not in COUNTERS:
            known.exchanged, known.readers = True, {Role.LEARNER} if name in named else set()
            exchange.fields[name] = known
            known.marks[Mark.EXCHANGED] = wiring.slot.name
    wiring.notes[Mark.EXCHANGED] = wiring.slot.name
    wiring.exchanges.append(exchange)
    wiring.at_end(lambda: _route(wiring, exchange))


def _route(wiring: Wiring, exchange: _Exchange) -> None:
    """Tell the exchanger what it carries, now that it is known which stages read each field."""
    if not wiring.split:
        return
    if not wiring.connected:
        wiring.refuse(
            "has nothing to exchange with: this process has only some of the roles, and no other is connected",
            "Set no role, and start the script with `treadle run` to split it.",
        )
    gathering = [each for each in wiring.exchanges if each.collected] or wiring.exchanges[-1:]
    if exchange in gathering[1:]:
        wiring.refuse(
            f"would bring the learner ctx.{exchange.collected[0]}, but collectors send once an iteration",
            "Use one ContextExchanger, after all of the collectors' stages.",
        )
    exchanger: Any = exchange.slot.middleware
    for name, known in exchange.fields.items():
        for reader in known.readers - {Role.LEARNER}:
            if wiring.apart(known.roles, [reader]):
                _route_down(wiring, name, known, reader, wiring.exchanges.index(gathering[0]), exchanger)
    if exchange is gathering[0]:
        unneeded = {name for name in exchange.consumed & exchange.fields.keys() if not exchange.fields[name].readers}
        own = [name for name, known in exchange.fields.items() if not known.roles or Role.COLLECTOR in known.roles]
        exchanger.up = [name for name in dict.fromkeys([*flow.TIME_AXIS, *own]) if name not in unneeded]
        exchanger.lockstep = _in_lockstep(wiring)


def _route_down(wiring: Wiring, name: str, known: Field, reader: Role, gathering: int, exchanger: Any) -> None:
    here = [each.slot for each in wiring.exchanges].index(wiring.slot)
    if Role.LEARNER not in known.roles and reader is Role.COLLECTOR:
        wiring.refuse(f"cannot take ctx.{name} from the evaluator to collectors", "Copy it in a learner's stage first.")
    if reader is Role.COLLECTOR and here > gathering:
        wiring.refuse(
            f"gets ctx.{name} from {known.writer} after the collectors have finished the iteration",
            f"Put {known.writer} and this exchanger before the collector.",
        )
    exchanger.down.append((reader, name))


def _in_lockstep(wiring: Wiring) -> bool:
    asked, needed_by = wiring.run.lockstep, wiring.notes.get(_NEEDS_LOCKSTEP)
    if needed_by and asked is False:
        wiring.refuse(
            f"cannot let collectors run ahead: {needed_by} trains only on data from its present weights",
            "Unset run.lockstep, or use impala or appo, which correct for older ones.",
        )
    lockstep = bool(needed_by or asked)
    if lockstep and wiring.run.queue != RunSettings().queue:
        wiring.refuse("runs in lockstep, where no rollout waits", "Unset run.queue.")
    return lockstep


@stage(wire=_wire_context)
class ContextExchanger:
    """Passes what earlier stages wrote on to the roles of later ones. `fields` adds those of undeclared stages.

    In lockstep the learner gets every collector's data, joined. Otherwise it gets one collector's, oldest first.
    """

    def __init__(self, fields: Iterable[str] | None = None) -> None:
        self.up: list[str] = []
        self.down: list[tuple[Role, str]] = []
        self.lockstep = True
        self._task = current_task()

    def on_wired(self, slot: Slot) -> None:
        self.up, self.down = [], []

    def on_start(self, ctx: Context) -> None:
        for role, name in self.down:
            self._task.coordinator.fields_down[role].add(name)

    def __call__(self, ctx: Context) -> None:
        coordinator = self._task.coordinator
        if not self.up:
            return
        if isinstance(coordinator, Driver):
            if coordinator.run.collectors:
                self._gather(coordinator, ctx)
            if coordinator.run.learners > 1:
                coordinator.forward({**fields_of(ctx, self.up), **counters_of(ctx)})
        elif isinstance(coordinator, Worker) and coordinator.assignment.role is Role.COLLECTOR:
            coordinator.fields_up = self._to_send(ctx)
        elif isinstance(coordinator, Worker) and coordinator.assignment.role is Role.LEARNER:
            vars(ctx).update(coordinator.take_forwarded())

    def _to_send(self, ctx: Context) -> dict[str, Any]:
        """Copies, since they go only when the iteration ends, and a later stage may edit the fields before then.

        Fragments travel as plain columns, and become a batch only if a stage of the learner reads them.
        """
        fields = copy_tree(fields_of(ctx, [name for name in self.up if name != "trajectories"]), "ctx", "send")
        if "trajectories" in self.up and (fragments := peek(ctx, "trajectories")) is not None:
            fields["trajectories"] = copied(to_arrays(fragments))
        return fields

    def _gather(self, driver: Driver, ctx: Context) -> None:
        sent = [self._fields(report, driver.run.collectors) for report in driver.gather(self._task, self.lockstep)]
        for name in self.up:
            values = [fields[name] for fields in sent if name in fields]
            if values and name == "trajectories":
                set_lazy(ctx, name, merge_field(name, values), make_batch)
            elif values:
                setattr(ctx, name, merge_field(name, values))

    def _fields(self, report: Report, collectors: int) -> dict[str, Any]:
        """A fragment gains columns that say which of the run's environments it is from."""
        fields, index = report.content["fields"], report.member.assignment.router.index
        if "trajectories" in fields:
            fields["trajectories"] = to_arrays(fields["trajectories"])
            for fragment in flow.fragments_in(fields["trajectories"]):
                steps, envs = layout = fragment["reward"].shape[:2]
                fragment["stream"] = np.tile(np.arange(index * envs, (index + 1) * envs), (steps, 1))
                fragment["streams"] = np.full(layout, collectors * envs)
                fragment.setdefault("restarted", np.zeros(layout, bool))
                fragment["restarted"][:1] |= report.fresh
        return fields


def _wire_model(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    policy = arguments["policy"]
    wiring.notes[rules.SHARES_WEIGHTS] = wiring.slot.name
    if not (policy.tolerates_lag or policy.trains_on == "replay"):
        wiring.notes[_NEEDS_LOCKSTEP] = type(policy).__name__


@stage(wire=_wire_model)
class ModelExchanger:
    """Gives collectors and the evaluator the learner's weights, with each command. They wait for the first."""

    def __init__(self, policy: Policy | PolicyGroup) -> None:
        shared = task.coordinator.shared
        shared[f"weights-{len(shared)}"] = Shared(policy.get_weights, policy.set_weights)

    def __call__(self, ctx: Context) -> None:
        """The weights are in place before a worker's iteration begins, wherever this stage stands."""
