"""Environments that stand for a family of tasks: they offer `sample_tasks(count)` and `set_task(task)`."""

from collections.abc import Iterator, Mapping
from typing import Any

from engine.config.imports import takes
from engine.envs.make import Envs
from engine.errors import ConfigError


def check_offers_tasks(envs: Envs) -> None:
    if missing := [name for name in ("sample_tasks", "set_task") if not takes(envs.attribute(name), "one argument")]:
        raise ConfigError(
            f"Meta-learning needs a family of tasks, but {envs.name} has no "
            f"{' or '.join(missing)} of one argument. Give it sample_tasks(count), which returns a list, and "
            "set_task(task). treadle.envs:Navigation is an example."
        )


def fresh_tasks(envs: Envs, count: int) -> Iterator[Any]:
    """Draw `count` tasks, and set all the environments to each in turn. A task's episodes must begin with a reset."""
    check_offers_tasks(envs)
    sample: Any = envs.attribute("sample_tasks")
    owner = getattr(sample, "__self__", envs.example)
    owner.np_random = envs.rng("tasks")  # it may never have been reset, and so never seeded
    tasks = sample(count)
    if isinstance(tasks, Mapping) or not hasattr(tasks, "__len__") or len(tasks) != count:
        name = type(owner).__name__
        raise ConfigError(f"{name}.sample_tasks({count}) should return {count} tasks in a list (got {tasks!r}).")
    for task in tasks:
        envs.call("set_task", task)
        yield task
    envs.obs = None  # no episode goes on, so a checkpoint has none to play again
