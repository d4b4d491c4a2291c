"""What a task and its exchangers ask of the other processes, whether this one leads them or is one of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.config.schema import RunSettings
from engine.distributed.activity import Meter
from engine.distributed.learners import LearnerGroup
from engine.distributed.shared_memory import Memory
from engine.envs.carried import Moments
from engine.runner.context import COUNTERS, Context
from engine.runner.roles import Role

if TYPE_CHECKING:
    from engine.runner.task import Task


class Shared(NamedTuple):
    """Something that goes down with each command: the lead calls `get`, and workers of these roles call `put`."""

    get: Callable[[], Any]
    put: Callable[[Any], None]
    roles: Collection[Role] = (Role.COLLECTOR, Role.EVALUATOR)


class Coordinator(ABC):
    def __init__(self, run: RunSettings, learner_rank: int) -> None:
        self.run = run
        self.shared: dict[str, Shared] = {}
        self.fields_down: dict[Role, set[str]] = {role: set() for role in Role}  # of the context, with each command
        self.shared_memory: Memory | None = None  # memory that every process maps, if they are on one machine
        self.meter = Meter()
        self.learners = LearnerGroup(learner_rank, run, self.meter, self._explain_lost_learner)

    @property
    def failure(self) -> Exception | None:
        """Why a collector or the evaluator is lost for good, if one is. The lead saves, and then raises this."""
        return None

    def connect(self, task: "Task") -> None:  # noqa: B027 (optional)
        """The pipeline is checked, and no run folder is made yet."""

    def start(self, task: "Task", saved: Mapping[str, Any] | None) -> None:  # noqa: B027 (optional)
        """The stages are about to load `saved`, if there is such a state, and to start."""

    @abstractmethod
    def meet(self, task: "Task") -> None:
        """The stages have started. Returns once those of all other processes have."""

    @abstractmethod
    def begin_iteration(self, task: "Task") -> None: ...

    @abstractmethod
    def end_iteration(self, task: "Task") -> None: ...

    @abstractmethod
    def statistics(self, task: "Task") -> list[Moments] | None:
        """Those of the wrappers that normalise observations in training. None until they have come."""

    def state_dict(self, task: "Task") -> dict[str, Any] | None:
        """What the other processes hold, for a checkpoint."""
        return None

    def finish(self, task: "Task") -> None:  # noqa: B027 (optional)
        """The last iteration is over."""

    def stepped(self, count: int) -> None:  # noqa: B027 (optional)
        """This process has stepped `count` environments, so it is not hanging."""

    def _explain_lost_learner(self) -> None:  # noqa: B027 (optional)
        """Raise an error that says why another learner stopped answering, if that can be found out."""


def counters_of(ctx: Context) -> dict[str, int]:
    return {name: getattr(ctx, name) for name in COUNTERS}


def fields_of(ctx: Context, names: Collection[str]) -> dict[str, Any]:
    """Those of the fields that hold something."""
    return {name: value for name in names if (value := getattr(ctx, name, None)) is not None}


def add_metrics(ctx: Context, metrics: Mapping[str, list[float]]) -> None:
    for name, values in metrics.items():
        ctx.metrics.setdefault(name, []).extend(values)
