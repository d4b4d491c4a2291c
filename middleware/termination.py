"""Ending a run."""

from collections.abc import Mapping
from typing import Any

from engine.errors import ConfigError
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from engine.runner.wiring import Wiring
from middleware import flow


def _wire(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    if arguments["max_train_iter"] is None:
        flow.needs_env_steps(wiring, "waits for max_env_step environment steps")


@stage(roles=[Role.LEARNER], wire=_wire)
def termination_checker(max_env_step: int | None = None, max_train_iter: int | None = None) -> Middleware:
    """Finish the task with the iteration in which either limit is reached."""
    if max_env_step is None and max_train_iter is None:
        raise ConfigError("termination_checker has no limit. Give it max_env_step or max_train_iter.")
    if not all(isinstance(limit, int | float | None) for limit in (max_env_step, max_train_iter)):
        raise ConfigError("termination_checker takes numbers, as in max_env_step=cfg.run.env_steps.")

    def check(ctx: Context) -> None:
        if max_env_step is not None and ctx.env_step >= max_env_step:
            task.finish = True
        if max_train_iter is not None and ctx.train_iter >= max_train_iter:
            task.finish = True

    return check
