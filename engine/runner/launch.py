"""What a task needs from whoever started the program: its roles, its folder, and how it is taken up again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.config.schema import RunSettings
from engine.runner.coordinator import Coordinator, Unlaunched
from engine.runner.placement import with_device_to_share

_current: ContextVar["Launch | None"] = ContextVar("treadle_launch", default=None)


@dataclass
class Launch:
    lead: Callable[[RunSettings, "Launch"], Coordinator] | None = None  # makes what starts the other processes
    run: Mapping[str, Any] = field(default_factory=dict)  # settings that take the place of the config's
    out: Path | None = None
    resume: Path | None = None
    script: Path | None = None  # where the script is on this machine, if the program is one
    importing: Path | None = None  # the script, while it is being imported and its main() is not yet called
    worker: Coordinator | None = None  # in a process that a lead started
    is_recipe: bool = False  # the pipeline is the one that `treadle train` builds
    how_to_go_on: str | None = None  # after a stop, if that is not by resuming this one run
    used: bool = False  # a task has run
    taken: bool = False  # a task is open

    def coordinator(self, run: RunSettings) -> Coordinator:
        """For a task with these settings."""
        if self.worker is not None:
            return self.worker
        if run.processes == 1:
            return Coordinator(run)
        run = with_device_to_share(run)
        return Unlaunched(run) if self.lead is None else self.lead(run, self)

    @contextmanager
    def held(self) -> Iterator[None]:
        self.taken = True
        try:
            yield
        finally:
            self.taken = False

    @contextmanager
    def active(self) -> Iterator["Launch"]:
        outer = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(outer)


def current_launch() -> Launch:
    """A task that is started inside another runs alone."""
    launch = _current.get()
    return Launch() if launch is None or launch.taken else launch
