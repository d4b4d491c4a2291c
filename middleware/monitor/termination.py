"""Ending a run."""

import math

from engine.errors import ConfigError
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.marks import Mark
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task


class _Limits:
    def __init__(self, env_steps: float | None, updates: float | None) -> None:
        self._env_steps, self._updates = (math.inf if limit is None else limit for limit in (env_steps, updates))

    def on_start(self, ctx: Context) -> None:
        """A resumed run may have reached them already."""
        self(ctx)

    def __call__(self, ctx: Context) -> None:
        if ctx.env_step >= self._env_steps or ctx.train_iter >= self._updates:
            task.finish = True


@stage(roles=[Role.LEARNER], requires=lambda max_train_iter: [Mark.COLLECTED] if max_train_iter is None else [])
def termination_checker(max_env_step: int | None = None, max_train_iter: int | None = None) -> Middleware:
    """Finish the task with the iteration in which either limit is reached."""
    if max_env_step is None and max_train_iter is None:
        raise ConfigError("termination_checker has no limit. Give it max_env_step or max_train_iter.")
    if not all(isinstance(limit, int | float | None) for limit in (max_env_step, max_train_iter)):
        raise ConfigError("termination_checker takes numbers, as in max_env_step=cfg.run.env_steps.")
    return _Limits(max_env_step, max_train_iter)
