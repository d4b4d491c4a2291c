"""A process that the lead started. It runs the lead's program, and makes one iteration for each command."""

import logging
import pickle
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from engine.data.trees import split_tree
from engine.distributed.assignment import Assignment
from engine.distributed.peer import Peer, fields_of
from engine.distributed.shared_memory import Memory
from engine.distributed.transport import Link, Packet, WorkerLostError
from engine.envs.carried import Moments
from engine.errors import ConfigError, NonFiniteError, TreadleError, WiringError
from engine.notices import log
from engine.runner.coordinator import Shared, counters_of
from engine.runner.launch import Launch
from engine.runner.roles import Role
from engine.runner.state import training_statistics

if TYPE_CHECKING:
    from engine.runner.task import Task


class Dismissed(BaseException):
    """Ends a worker's program at `task.run()`, so that what follows that call happens in the lead alone."""


class Worker(Peer):
    leads = False

    def __init__(self, link: Link, assignment: Assignment, shared_memory: Memory | None) -> None:
        super().__init__(assignment.run, [assignment.role], assignment.router)
        self.assignment, self.shared_memory, self.run_dir = assignment, shared_memory, assignment.run_dir
        self.fields_up: dict[str, Any] = {}  # what this iteration's result will carry
        self.relays_notices = False
        self._evaluated: Mapping[str, Any] | None = None  # what an evaluator has just measured
        self._link, self._sending = link, threading.RLock()
        self._credit = self._version = 0
        self._owes_state = self._sends_statistics = False
        self._statistics: list[Moments] | None = None  # in an evaluator, those of its latest command
        self._fields: Mapping[str, Any] = {}
        self._counters: dict[str, int] = {}
        self._pulse_period, self._next_pulse = min(1.0, self.run.timeout / 4), 0.0

    def given_state(self) -> Mapping[str, Any] | None:
        return None if self.assignment.state is None else self.assignment.state.open()

    def evaluated(self, task: "Task", state: Mapping[str, Any]) -> None:
        self._evaluated = state

    def start(self, task: "Task", saved: Mapping[str, Any] | None) -> None:
        # The lead gives the notices about building the pipeline, and those of the learners' stages.
        self.relays_notices = self.assignment.role is not Role.LEARNER
        self.shared["statistics"] = Shared(lambda: self._statistics, self._take_statistics)
        self._sends_statistics = self.assignment.role is Role.COLLECTOR and bool(training_statistics(task.pipeline))

    def statistics(self, task: "Task") -> list[Moments] | None:
        return self._statistics

    def meet(self, task: "Task") -> None:
        task.defer(self.learners.close)
        _state_of(task)
        self.send("ready")

    def begin_iteration(self, task: "Task") -> None:
        """Wait for a command. A collector that has several acts on the latest weights among them."""
        latest, ctx = None, task.ctx
        drains = self.assignment.role is Role.COLLECTOR
        while (drains or not self._credit) and (packet := self._next_packet(task)):
            if packet.channel == "command":
                latest, self._credit = packet, self._credit + 1
            elif packet.channel == "state":
                self._owes_state = True
            elif packet.channel == "join":
                host, port = packet.open()
                self.learners.join(host, port, task.settings.run.device)
            else:
                latest, self._credit = None, 0
                self._finish(task, packet)
        if latest is not None:
            self._obey(task, latest)
        if not self._counters:
            self.meter.read()  # the wait for the first command is start-up
        self._credit -= 1
        self._counters = counters_of(ctx)
        vars(ctx).update(self._fields)

    def end_iteration(self, task: "Task") -> None:
        counted = {name: getattr(task.ctx, name) - self._counters[name] for name in ("env_step", "env_episode")}
        if self.assignment.role is Role.LEARNER:
            self.meter.steps += counted["env_step"]
            self.meter.updates += task.ctx.train_iter - self._counters["train_iter"]
        statistics = {"statistics": training_statistics(task.pipeline)} if self._sends_statistics else {}
        self._report("result", task, counted=counted, **statistics)

    def stepped(self, count: int) -> None:
        self.meter.steps += count
        if (now := monotonic()) > self._next_pulse:
            self._next_pulse = now + self._pulse_period
            self.send("pulse")

    def take_forwarded(self) -> Any:
        """In a further learner: the fresh data that the lead's exchanger has for this iteration."""
        packet = self._receive(wait=True)
        assert packet is not None
        assert packet.channel == "data"
        return packet.open()

    def send(self, channel: str, tree: Any = None) -> None:
        packet = Packet.of(channel, tree, self._version)
        with self._sending:
            self._link.send(packet)

    def _take_statistics(self, statistics: list[Moments] | None) -> None:
        self._statistics = statistics

    def _next_packet(self, task: "Task") -> Packet | None:
        if self._owes_state and not self._credit:
            self._owes_state = False
            self.send("state", _state_of(task))
        return self._receive(wait=not self._credit)

    def _receive(self, wait: bool) -> Packet | None:
        with self.meter.waiting():
            packet = self._link.receive(wait)
        if packet is not None and packet.channel == "stop":
            raise Dismissed
        return packet

    def _obey(self, task: "Task", packet: Packet) -> None:
        command = packet.open()
        self._version, self._fields = packet.version, command["fields"]
        vars(task.ctx).update(command["counters"])
        for name, value in command["shared"].items():
            if name not in self.shared:
                raise WiringError(f"The learner shares {name}, but this process has no stage for it. Add it in all.")
            self.shared[name].put(value)

    def _finish(self, task: "Task", packet: Packet) -> None:
        self._obey(task, packet)
        task.pipeline.notify("on_finish", task.ctx)
        times = [(slot.name, slot.calls, slot.seconds) for _, slot in task.pipeline.walk() if slot.active]
        self._report("finished", task, times=times)

    def _report(self, channel: str, task: "Task", **details: Any) -> None:
        ctx, role = task.ctx, self.assignment.role
        if role is Role.EVALUATOR:
            written = [name for _, slot in task.pipeline.walk() if slot.roles == {role} for name in slot.writes]
            self.fields_up = fields_of(ctx, {"eval_value", *written})
            if ctx.eval_value is not None and channel == "result":
                ctx.log("eval/env_step", ctx.env_step)
        report = {"fields": self.fields_up, "activity": vars(self.meter.read()), **details}
        if role is not Role.LEARNER:  # a further learner would repeat what the lead logs and decides
            report.update(metrics=ctx.metrics, finish=task.finish)
        if self._evaluated is not None:  # the lead cannot wait for an evaluator's state when it needs it
            report.update(evaluated=self._evaluated, state=_state_of(task))
        self.send(channel, report)
        ctx.metrics.clear()
        self.fields_up, self._evaluated, task.finish = {}, None, False


def _state_of(task: "Task") -> dict[str, Any]:
    """State that cannot be saved is a mistake, which no restart would mend."""
    try:
        split_tree(state := task.state_dict(), "state", "save")
    except TreadleError as error:
        raise ConfigError(str(error)) from None
    return state


class _ToLead(logging.Handler):
    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self._worker = worker

    def emit(self, record: logging.LogRecord) -> None:
        if self._worker.relays_notices:
            self._worker.send("log", [record.getMessage(), record.levelno])


def work(link: Link, assignment: Assignment, shared_memory: Memory | None = None) -> None:
    """A worker's whole life. However it fails, the lead is told."""
    worker = Worker(link, assignment, shared_memory)
    log.handlers, log.propagate = [_ToLead(worker)], False
    log.setLevel(logging.INFO)
    try:
        with suppress(Dismissed, WorkerLostError), Launch(script=assignment.script, worker=worker).active():
            pickle.loads(assignment.program)()
            raise ConfigError("The script ended without calling task.run(). Every process must reach that call.")
    except BaseException as error:
        mistake = str(error) if isinstance(error, ConfigError | NonFiniteError | WiringError) else None
        summary = traceback.format_exception_only(error)[0].strip()
        failure = {"mistake": mistake, "non_finite": isinstance(error, NonFiniteError), "summary": summary}
        worker.send("failure", {**failure, "traceback": traceback.format_exc()})
