"""The lead learner's side of a run in roles: it gives the commands, and owns the counters."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.config.schema import RunSettings
from engine.distributed.activity import Activity
from engine.distributed.assignment import Assignment, places, resumed
from engine.distributed.local import LocalCluster
from engine.distributed.peer import Peer, add_metrics, fields_of
from engine.distributed.supervisor import Supervisor, WorkerHandle
from engine.distributed.transport import Cluster, Packet
from engine.envs.carried import Moments, pooled
from engine.errors import ConfigError
from engine.extras import install_command
from engine.notices import log
from engine.runner.context import Context
from engine.runner.coordinator import Shared, counters_of
from engine.runner.interrupts import CutShort
from engine.runner.launch import Launch
from engine.runner.placement import lead_roles
from engine.runner.roles import Role, Router

if TYPE_CHECKING:
    from engine.runner.task import Task

LEAD = "learner-0"
_SECONDS_BETWEEN_EVALUATOR_COMMANDS = 0.1
_SECONDS_BETWEEN_REPORTS = 1.0
_SILENCE_WHEN_STOPPING = 2.0  # seconds; a collector that is stepping says so every second


class Report(NamedTuple):
    """A worker's answer to a command."""

    member: WorkerHandle
    fresh: bool  # the first since a restart
    version: int
    content: dict[str, Any]


class Driver(Peer):
    """`program` turns the task's config into a pickled function, which each worker calls."""

    def __init__(self, program: Callable[[Mapping[str, Any] | None], bytes], run: RunSettings, launch: Launch) -> None:
        super().__init__(run, lead_roles(run), Router(is_active=True))
        self.rates: dict[str, dict[str, float]] = {}  # each process's latest
        self._pickle_program, self._launch = program, launch
        self._reports: dict[Role, deque[Report]] = {role: deque() for role in Role}
        self._finished: list[Report] = []
        self._statistics: dict[str, list[Moments]] = {}  # by collector, as of its latest rollout that was taken
        self._total = Activity()
        self._before: dict[str, int] = {}
        self._reported_at = self._evaluator_commanded_at = 0.0

    def connect(self, task: "Task") -> None:
        if self._launch.used:
            raise ConfigError("A script that runs in roles can run one task, and this is its second. Split it in two.")
        self._program = self._pickle_program(task.cfg)
        self._cluster = self._open_cluster()
        task.defer(self._cluster.close)
        self._supervisor = Supervisor(self._cluster, self.run, self._take_report, self._take_failure)
        task.defer(self._supervisor.close)
        task.defer(self.learners.close)

    def start(self, task: "Task", saved: Mapping[str, Any] | None) -> None:
        assignments = [
            Assignment(role, router, self.run, task.run_dir, self._launch.script, self._program)
            for role, router in places(self.run)[1:]
        ]
        self._supervisor.start(assignments if saved is None else resumed(assignments, saved))
        members = {member.assignment.name: member for member in self._supervisor.members}
        own = (saved or {}).get("crew") or {}
        for name, *report in own.get("rollouts", ()):
            self._reports[Role.COLLECTOR].append(Report(members[name], *report))
        self._statistics = dict(own.get("statistics", {}))
        self.shared["statistics"] = Shared(lambda: self.statistics(task), lambda _: None, [Role.EVALUATOR])

    def state_dict(self, task: "Task") -> dict[str, Any]:
        """Each collector gives its state once it has carried out its commands, and their rollouts are kept too."""
        asked = [member for member in self._members(Role.COLLECTOR) if member.ready]
        for member in asked:
            member.saved = None
            member.ask(Packet.of("state"))

        self._wait_until(lambda: not any(each.owed for each in asked) or self._waits_in_vain(task))
        workers = [each for each in self._supervisor.members if each.role is not Role.LEARNER]
        return {
            "restarts": {each.assignment.name: each.assignment.router.restarts for each in workers},
            "workers": {each.assignment.name: each.saved for each in workers},
            "rollouts": [(each.member.assignment.name, *each[1:]) for each in self._reports[Role.COLLECTOR]],
            "statistics": self._statistics,
        }

    def statistics(self, task: "Task") -> list[Moments] | None:
        if not self.run.collectors:
            return super().statistics(task)
        each = [self._statistics[name] for name in sorted(self._statistics)]
        return [pooled(moments) for moments in zip(*each, strict=True)] if each else None

    def meet(self, task: "Task") -> None:
        self._supervisor.await_start()
        if others := self._members(Role.LEARNER):
            address = self.learners.listen(self._cluster.address)
            for member in others:
                member.send(Packet.of("join", address))
            self.learners.join(*address, task.settings.run.device)
        self.meter.read()
        self._reported_at = monotonic()

    def begin_iteration(self, task: "Task") -> None:
        if self.run.evaluators or self.run.learners > 1:
            self._supervisor.poll(wait=False)
            self._apply_evaluations(task)
        if others := self._members(Role.LEARNER):
            self._wait_until(lambda: all(member.owed < 2 for member in others), for_learners=True)
            self._command(others, task.ctx)
        self._before = counters_of(task.ctx)

    def end_iteration(self, task: "Task") -> None:
        ctx, now = task.ctx, monotonic()
        self.meter.steps += ctx.env_step - self._before["env_step"]
        self.meter.updates += ctx.train_iter - self._before["train_iter"]
        if now - self._evaluator_commanded_at > _SECONDS_BETWEEN_EVALUATOR_COMMANDS:
            self._evaluator_commanded_at = now
            self._command([each for each in self._members(Role.EVALUATOR) if each.ready and not each.owed], ctx)
        if now - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._log_activity(ctx)

    def gather(self, task: "Task", lockstep: bool) -> list[Report]:
        """In lockstep, a rollout from each collector on the present weights. Otherwise the oldest that has come.

        A collector gets its next command only when the learner takes a rollout, so at most `run.queue` of its rollouts
        are ever under way or waiting.
        """
        ctx, waiting, collectors = task.ctx, self._reports[Role.COLLECTOR], self._members(Role.COLLECTOR)
        wanted, ahead = (len(collectors), 1) if lockstep else (1, self.run.queue)

        def command_more() -> None:
            untaken = [report.member for report in waiting]
            ready = [member for member in collectors if member.ready]
            self._command([each for each in ready for _ in range(ahead - each.owed - untaken.count(each))], ctx)

        def enough() -> bool:
            if len(waiting) < wanted:
                if self.failure is not None:
                    raise CutShort
                command_more()
                if self._waits_in_vain(task):
                    log.warning("The collectors are silent, so the checkpoint is taken in mid-iteration.")
                    raise CutShort
            return len(waiting) >= wanted

        self._supervisor.poll(wait=False)
        self._wait_until(enough)
        reports = sorted([waiting.popleft() for _ in range(wanted)], key=lambda report: collectors.index(report.member))
        for report in reports:
            self._apply(task, report)
            self._statistics[report.member.assignment.name] = report.content.get("statistics", [])
            for name, count in report.content["counted"].items():
                setattr(ctx, name, getattr(ctx, name) + count)
            ctx.log("policy_lag", ctx.train_iter - report.version)
        if not lockstep:
            command_more()
        return reports

    def forward(self, data: Mapping[str, Any]) -> None:
        """Give the further learners this iteration's fresh data."""
        if others := self._members(Role.LEARNER):
            packet = Packet.of("data", data)
            for member in others:
                member.send(packet)

    def finish(self, task: "Task") -> None:
        """Have every worker's stages finish. Only an evaluator is waited for through a restart."""
        self._log_activity(task.ctx)
        self._finished.clear()
        asked: dict[WorkerHandle, int] = {}

        def all_done() -> bool:
            if self.failure is not None:
                raise self.failure
            done = [report.member for report in self._finished]
            needed = [each for each in self._supervisor.members if each.ready or each.role is Role.EVALUATOR]
            for member in needed:
                restarts = member.assignment.router.restarts
                if member.ready and member not in done and asked.get(member) != restarts:
                    asked[member] = restarts
                    self._command([member], task.ctx, "finish")
            return all(member in done for member in needed)

        self._supervisor.poll(wait=False)
        self._wait_until(all_done, for_learners=True)
        self._apply_evaluations(task)
        for report in self._finished:
            self._apply(task, report)
            vars(task.ctx).update(report.content["fields"])
        self._add_stage_times(task)

    def activity(self) -> dict[str, tuple[Activity, int]]:
        """Each process's work over the whole run, and its restarts."""
        members = self._supervisor.members
        others = {each.assignment.name: (each.total, each.assignment.router.restarts) for each in members}
        return {LEAD: (self._total, 0), **others}

    def _open_cluster(self) -> Cluster:
        if self.run.cluster is None:
            cluster = LocalCluster()
            self.shared_memory = cluster.shared_memory
            return cluster
        try:
            from engine.distributed.ray_cluster import RayCluster
        except ModuleNotFoundError as error:
            raise ConfigError(f"run.cluster needs Ray ({error}). Run: {install_command('ray')}") from None
        return RayCluster(self.run, self._launch.script)

    def _members(self, role: Role) -> list[WorkerHandle]:
        return [member for member in self._supervisor.members if member.role is role]

    def _wait_until(self, condition: Callable[[], bool], for_learners: bool = False) -> None:
        while not condition():
            with self.meter.waiting():
                self._supervisor.poll(wait=True, for_learners=for_learners)

    def _waits_in_vain(self, task: "Task") -> bool:
        return task.stopping and self._supervisor.is_stalled(_SILENCE_WHEN_STOPPING)

    def _command(self, members: Sequence[WorkerHandle], ctx: Context, channel: str = "command") -> None:
        if not members:
            return
        role = members[0].role
        shared = {name: each.get() for name, each in self.shared.items() if role in each.roles}
        command = {"counters": counters_of(ctx), "fields": fields_of(ctx, self.fields_down[role]), "shared": shared}
        packet = Packet.of(channel, command, version=ctx.train_iter)
        for member in members:
            member.ask(packet)

    def _take_report(self, member: WorkerHandle, packet: Packet) -> None:
        report, member.fresh = Report(member, member.fresh, packet.version, packet.open()), False
        if packet.channel == "finished":
            self._finished.append(report)
        elif member.role is not Role.LEARNER:
            self._reports[member.role].append(report)
        if packet.channel == "result" or member.role is Role.EVALUATOR:
            activity = Activity(**report.content["activity"])
            member.total, member.recent = member.total + activity, member.recent + activity

    def _take_failure(self, error: Exception) -> None:
        self.failure = self.failure or error

    def _apply(self, task: "Task", report: Report) -> None:
        add_metrics(task.ctx, report.content.get("metrics", {}))
        task.finish = task.finish or report.content.get("finish", False)
        if "evaluated" in report.content:
            report.member.saved = report.content["state"]
            task.checkpointer.keep_if_best(report.content["evaluated"])

    def _apply_evaluations(self, task: "Task") -> None:
        while self._reports[Role.EVALUATOR]:
            report = self._reports[Role.EVALUATOR].popleft()
            self._apply(task, report)
            vars(task.ctx).update(report.content["fields"])

    def _log_activity(self, ctx: Context) -> None:
        self._reported_at = monotonic()
        recent = {LEAD: self.meter.read()}
        self._total += recent[LEAD]
        for member in self._supervisor.members:
            recent[member.assignment.name], member.recent = member.recent, Activity()
        for name, activity in recent.items():
            if activity.seconds:
                self.rates[name] = activity.rates()
                for figure, value in self.rates[name].items():
                    ctx.log(f"roles/{name}/{figure}", value)

    def _add_stage_times(self, task: "Task") -> None:
        """Give each stage that runs elsewhere the mean of its calls and seconds there."""
        for _, slot in task.pipeline.walk():
            times = [each[1:] for report in self._finished for each in report.content["times"] if each[0] == slot.name]
            if times and not slot.active:
                slot.calls = sum(calls for calls, _ in times) // len(times)
                slot.seconds = sum(seconds for _, seconds in times) / len(times)

    def _explain_lost_learner(self) -> None:
        deadline = monotonic() + 2
        self._wait_until(lambda: monotonic() > deadline)
