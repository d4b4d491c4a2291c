"""Which processes a run has, and what each is told as it starts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine.config.schema import RunSettings
from engine.distributed.transport import Packet
from engine.errors import ConfigError
from engine.notices import log
from engine.runner.roles import Role, Router


@dataclass(frozen=True)
class Assignment:
    role: Role
    router: Router
    run: RunSettings
    run_dir: Path | None
    script: Path | None
    program: bytes  # a pickled function that builds and runs the task
    state: Packet | None = None  # to go on from

    @property
    def name(self) -> str:
        return f"{self.role}-{self.router.index}"


def places(run: RunSettings) -> list[tuple[Role, Router]]:
    """Each process's role and router, in order of node. The first is the lead."""
    counts = {Role.LEARNER: run.learners, Role.EVALUATOR: run.evaluators, Role.COLLECTOR: run.collectors}
    roles = [(role, index) for role, count in counts.items() for index in range(count)]
    return [(role, Router(True, node, index)) for node, (role, index) in enumerate(roles)]


def resumed(assignments: list[Assignment], saved: Mapping[str, Any]) -> list[Assignment]:
    """A further learner is a copy of the lead. A collector that saved nothing starts as after a restart."""
    coordinator = saved["crew"] or {"workers": {}}
    if coordinator["workers"].keys() != {each.name for each in assignments if each.role is not Role.LEARNER}:
        raise ConfigError(f"The run was saved with the workers {list(coordinator['workers'])}. Resume it with as many.")

    def resume(assignment: Assignment) -> Assignment:
        if assignment.role is Role.LEARNER:
            return replace(assignment, state=Packet.of("state", {**saved, "crew": None}))
        own, restarts = coordinator["workers"][assignment.name], coordinator["restarts"][assignment.name]
        if own is None and assignment.role is Role.COLLECTOR:
            log.warning(f"{assignment.name} had not given its state when the run was saved, so it starts afresh.")
            restarts += 1
        router = replace(assignment.router, restarts=restarts)
        return replace(assignment, router=router, state=own and Packet.of("state", own))

    return list(map(resume, assignments))
