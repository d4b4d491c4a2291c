"""Which processes a run has, and what each is told as it starts."""

from dataclasses import dataclass
from pathlib import Path

from engine.config.schema import RunSettings
from engine.runner.roles import Role, Router


@dataclass(frozen=True)
class Assignment:
    role: Role
    router: Router
    run: RunSettings
    run_dir: Path | None
    script: Path | None
    program: bytes  # a pickled function that builds and runs the task

    @property
    def name(self) -> str:
        return f"{self.role}-{self.router.index}"


def places(run: RunSettings) -> list[tuple[Role, Router]]:
    """Each process's role and router, in order of node. The first is the lead."""
    counts = {Role.LEARNER: run.learners, Role.EVALUATOR: run.evaluators, Role.COLLECTOR: run.collectors}
    roles = [(role, index) for role, count in counts.items() for index in range(count)]
    return [(role, Router(True, node, index)) for node, (role, index) in enumerate(roles)]


def lead_roles(run: RunSettings) -> set[Role]:
    """The lead learner also does what no other process is there for."""
    elsewhere = {Role.COLLECTOR: run.collectors, Role.EVALUATOR: run.evaluators}
    return {role for role in Role if not elsewhere.get(role)}
