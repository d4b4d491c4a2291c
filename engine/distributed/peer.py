"""What the lead and its workers have in common."""

from collections.abc import Collection, Mapping
from typing import Any

from engine.config.schema import RunSettings
from engine.distributed.activity import Meter
from engine.distributed.learners import LearnerGroup
from engine.distributed.shared_memory import Memory
from engine.runner.context import Context
from engine.runner.coordinator import Coordinator
from engine.runner.roles import Role, Router


class Peer(Coordinator):
    """One of several processes."""

    def __init__(self, run: RunSettings, roles: Collection[Role], router: Router) -> None:
        super().__init__(run, roles, router)
        self.shared_memory: Memory | None = None  # memory that every process maps, if they are on one machine
        self.meter = Meter()
        self.learners = LearnerGroup(router.index, run, self.meter, self._explain_lost_learner)

    def _explain_lost_learner(self) -> None:
        """Raise an error that says why another learner stopped answering, if that can be found out."""


def fields_of(ctx: Context, names: Collection[str]) -> dict[str, Any]:
    """Those of the fields that hold something."""
    return {name: value for name in names if (value := getattr(ctx, name, None)) is not None}


def add_metrics(ctx: Context, metrics: Mapping[str, list[float]]) -> None:
    for name, values in metrics.items():
        ctx.metrics.setdefault(name, []).extend(values)
