"""Starting workers, hearing from them, and restarting those that die, raise or hang."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

from engine.config.schema import RunSettings
from engine.distributed.activity import Activity
from engine.distributed.assignment import Assignment
from engine.distributed.transport import Cluster, Packet, WorkerLink, WorkerLostError
from engine.errors import ConfigError, NonFiniteError, WorkerError
from engine.notices import Notices, log
from engine.runner.roles import Role

STARTUP_SECONDS = 180.0  # beside run.timeout, for imports and the first step
FAILURES_COUNT_FOR = 600.0  # seconds
_SECONDS_TO_STOP = 2.0


@dataclass(eq=False)
class WorkerHandle:
    """The lead's record of a worker. It outlasts the worker's restarts."""

    assignment: Assignment
    link: WorkerLink | None = None
    ready: bool = False  # its stages have started
    running: bool = False  # it has made a step or an iteration
    recovered: bool = False  # it has answered a command since it last failed
    owed: int = 0  # commands that it has not answered
    fresh: bool = False  # its next rollout does not follow its last
    saved: Any = None  # the latest state that it gave
    heard: float = 0.0
    failures: list[float] = field(default_factory=list)
    total: Activity = field(default_factory=Activity)
    recent: Activity = field(default_factory=Activity)

    @property
    def role(self) -> Role:
        return self.assignment.role

    def send(self, packet: Packet) -> None:
        assert self.link is not None
        self.link.send(packet)

    def ask(self, packet: Packet) -> None:
        """Send something that it must answer in time."""
        if not self.owed:
            self.heard = monotonic()
        self.owed += 1
        self.send(packet)


class Supervisor:
    """`on_report(member, packet)` gets each answer to a command.

    `on_failure(error)` is told of a collector or evaluator that is lost for good. The learners are sound then, so the
    run can still save. Any other failure is raised.
    """

    def __init__(
        self,
        cluster: Cluster,
        run: RunSettings,
        on_report: Callable[[WorkerHandle, Packet], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.members: list[WorkerHandle] = []
        self._cluster, self._run, self._on_report, self._on_failure = cluster, run, on_report, on_failure
        self._all_started = False
        self._notices = Notices()

    def start(self, assignments: Iterable[Assignment]) -> None:
        for assignment in assignments:
            self.members.append(WorkerHandle(assignment))
            self._start(self.members[-1])

    def await_start(self) -> None:
        while not all(member.ready for member in self.members):
            self.poll(wait=True)
        self._all_started = True

    def poll(self, wait: bool, for_learners: bool = False) -> None:
        """Take in what has arrived, after a short wait for it if asked. Deal with any worker that has failed."""
        by_link = {member.link: member for member in self._present()}
        for link in self._cluster.wait(list(by_link), 0.2 if wait else 0) if by_link else ():
            self._read(by_link[link], link)
        for member in self._present():
            limit = self._run.timeout + (0 if member.running else STARTUP_SECONDS)
            if member.role is Role.LEARNER and member.ready and not for_learners:
                member.heard = monotonic()  # it may be waiting for the lead
            is_due = not member.ready or member.owed
            if is_due and monotonic() - member.heard > limit:
                self._fail(member, f"made no step for {limit:g} s (see run.timeout)")

    def is_stalled(self, seconds: float) -> bool:
        """Whether all that the lead could be waiting for have been silent for that long."""
        awaited = [each for each in self._present() if each.role is Role.COLLECTOR and (each.owed or not each.ready)]
        return all(monotonic() - member.heard > seconds for member in awaited)

    def close(self) -> None:
        links = [(member.link, member.ready) for member in self.members if member.link is not None]
        self.members = [replace(member, link=None) for member in self.members]
        deadline = monotonic() + _SECONDS_TO_STOP
        try:
            for link, _ in links:
                link.send(Packet.of("stop"))
            while links:
                link, ready = links.pop()
                link.close(max(deadline - monotonic(), 0) if ready else 0)
        finally:
            for link, _ in links:  # a second Ctrl-C
                link.close(0)

    def _present(self) -> list[WorkerHandle]:
        return [member for member in self.members if member.link is not None]

    def _start(self, member: WorkerHandle) -> None:
        member.link = self._cluster.start(member.assignment)
        member.ready = member.running = False
        member.owed, member.heard = 0, monotonic()
        state = member.assignment.state
        member.saved, member.fresh = state and state.open(), state is None and member.assignment.router.restarts > 0

    def _read(self, member: WorkerHandle, link: WorkerLink) -> None:
        while member.link is link:
            try:
                packet = link.receive(wait=False)
            except WorkerLostError as loss:
                self._fail(member, str(loss))
                return
            if packet is None:
                return
            member.heard = monotonic()
            self._handle(member, packet)

    def _handle(self, member: WorkerHandle, packet: Packet) -> None:
        match packet.channel:
            case "ready":
                member.ready, member.assignment = True, replace(member.assignment, state=None)
            case "state":
                member.saved, member.owed = packet.open(), member.owed - 1
            case "pulse":
                member.running = True
            case "log":
                self._notices.say(*packet.open())
            case "failure":
                self._raised(member, packet.open())
            case _:
                member.running = member.recovered = True
                member.owed = 0 if packet.channel == "finished" else member.owed - 1
                self._on_report(member, packet)

    def _raised(self, member: WorkerHandle, failure: dict[str, Any]) -> None:
        name = member.assignment.name
        if failure["non_finite"]:  # the learner may have taken some of it in
            raise NonFiniteError(f"In {name}: {failure['mistake']}")
        if failure["mistake"]:
            self._give_up(member, ConfigError(f"In {name}: {failure['mistake']}"))
            return
        if not self._all_started:  # it would fail in the same way again
            raise WorkerError(f"{name} failed as it started:\n{failure['traceback']}")
        self._fail(member, f"raised {failure['summary']}", f"\n{failure['traceback']}")

    def _fail(self, member: WorkerHandle, what: str, trace: str = "") -> None:
        assert member.link is not None
        link, member.link, now = member.link, None, monotonic()
        link.close(0)
        what = f"{member.assignment.name} ({link.where}) {what.rstrip('.')}"
        if member.role is Role.LEARNER:
            raise WorkerError(f"{what}. The run cannot go on without a learner.{trace}")
        counting = [then for then in member.failures if now - then < FAILURES_COUNT_FOR or not member.recovered]
        member.failures, member.recovered = [*counting, now], False
        count, allowed = len(member.failures), self._run.restarts
        if count > allowed:
            ending = f"It has had its {allowed} restarts (run.restarts), so the run ends."
            self._give_up(member, WorkerError(f"{what}. {ending}{trace}"))
            return
        log.warning(f"{what}. Restarting it ({count} of {allowed}).")
        router = member.assignment.router
        member.assignment = replace(member.assignment, router=replace(router, restarts=router.restarts + 1), state=None)
        self._start(member)

    def _give_up(self, member: WorkerHandle, error: Exception) -> None:
        if member.role is Role.LEARNER or not self._all_started:
            raise error
        link, member.link, member.ready, member.owed = member.link, None, False, 0
        if member.role is Role.COLLECTOR:
            member.saved = None  # it is from before rollouts that the learner has taken since
        if link is not None:
            link.close(_SECONDS_TO_STOP)
        self._on_failure(error)
