"""What a task asks of the run's other processes. By default there are none."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.config.schema import RunSettings
from engine.envs.carried import Moments
from engine.errors import ConfigError
from engine.runner.context import COUNTERS, Context
from engine.runner.placement import lead_roles
from engine.runner.roles import Role, Router
from engine.runner.state import training_statistics

if TYPE_CHECKING:
    from engine.runner.task import Task


class Shared(NamedTuple):
    """Something that goes down with each command: the lead calls `get`, and workers of these roles call `put`."""

    get: Callable[[], Any]
    put: Callable[[Any], None]
    roles: Collection[Role] = (Role.COLLECTOR, Role.EVALUATOR)


class Coordinator:
    """That of a process which runs alone. A `Launch` supplies a subclass for a run in roles."""

    leads = True  # this process owns the counters and the run folder, and decides when the run ends

    def __init__(self, run: RunSettings, roles: Collection[Role] = (), router: Router | None = None) -> None:
        self.run, self.roles, self.router = run, set(roles), router or Router()
        self.run_dir: Path | None = None  # if another process has made it
        self.failure: Exception | None = None  # why a worker is lost for good. The lead saves, and then raises this
        self.shared: dict[str, Shared] = {}
        self.fields_down: dict[Role, set[str]] = {role: set() for role in Role}  # of the context, with each command

    def connect(self, task: "Task") -> None:
        """The pipeline is checked, and no run folder is made yet."""

    def given_state(self) -> Mapping[str, Any] | None:
        """What the lead gave this process to go on from."""
        return None

    def start(self, task: "Task", saved: Mapping[str, Any] | None) -> None:
        """The stages are about to load `saved`, if there is such a state, and to start."""

    def meet(self, task: "Task") -> None:
        """The stages have started. Returns once those of all other processes have."""

    def begin_iteration(self, task: "Task") -> None:
        """A worker waits here for its command."""

    def end_iteration(self, task: "Task") -> None:
        """A worker reports here."""

    def stepped(self, count: int) -> None:
        """This process has stepped `count` environments, so it is not hanging."""

    def evaluated(self, task: "Task", state: Mapping[str, Any]) -> None:
        """An evaluation has measured these weights, which the lead keeps if they are the best."""
        task.checkpointer.keep_if_best(state)

    def statistics(self, task: "Task") -> list[Moments] | None:
        """Those of the wrappers that normalise observations in training. None until they have come."""
        return training_statistics(task.pipeline)

    def state_dict(self, task: "Task") -> dict[str, Any] | None:
        """What the other processes hold, for a checkpoint."""
        return None

    def finish(self, task: "Task") -> None:
        """The last iteration is over."""


class Unlaunched(Coordinator):
    """The lead of a run in roles that nothing can start the others of. Its pipeline can be checked and drawn."""

    def __init__(self, run: RunSettings) -> None:
        super().__init__(run, lead_roles(run), Router(is_active=True))

    def connect(self, task: "Task") -> None:
        raise ConfigError(
            f"The config asks for {self.run.processes} processes, but this script was started alone. Start it with "
            "`treadle run SCRIPT` or treadle.run(main), or set run.collectors=0, run.evaluators=0, run.learners=1."
        )


def counters_of(ctx: Context) -> dict[str, int]:
    return {name: getattr(ctx, name) for name in COUNTERS}
