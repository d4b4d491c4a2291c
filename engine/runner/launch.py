"""What a task needs from whoever started the program: its roles, its folder, and how it is taken up again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_current: ContextVar["Launch | None"] = ContextVar("treadle_launch", default=None)


@dataclass
class Launch:
    program: Callable[[Any], bytes] | None = None  # from the task's config to a pickled function that a worker calls
    run: Mapping[str, Any] = field(default_factory=dict)  # settings that take the place of the config's
    out: Path | None = None
    resume: Path | None = None
    script: Path | None = None  # where the script is on this machine, if the program is one
    importing: Path | None = None  # the script, while it is being imported and its main() is not yet called
    worker: Any = None  # in a worker, the Worker
    is_recipe: bool = False  # the pipeline is the one that `treadle train` builds
    how_to_go_on: str | None = None  # after a stop, if that is not by resuming this one run
    used: bool = False  # a task has run
    taken: bool = False  # a task is open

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
