"""What a process is given: its environment variables and its cores."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_runs_at_once = ContextVar("treadle_runs_at_once", default=1)


@contextmanager
def changed_environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        restore_environment(before)


def restore_environment(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def cores_shared_by(runs: int) -> Iterator[None]:
    """Inside, a run takes only its part of the cores: threads that outnumber them spend their time waiting."""
    outer = _runs_at_once.set(runs)
    try:
        yield
    finally:
        _runs_at_once.reset(outer)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // _runs_at_once.get(), 1)
