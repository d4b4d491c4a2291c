"""What a policy knows of the run that it is in. No other module of `policies` reads the task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import nn

from engine.distributed.learners import LearnerGroup
from engine.distributed.peer import Peer
from engine.environ import usable_cores
from engine.runner.roles import Role
from engine.runner.task import task

_WEIGHTS_WORTH_THREADS = 1_000_000
_MOST_THREADS = 8


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """A policy takes `Runtime.current()` unless it is given another. `Runtime()` is one learner, outside any run."""

    seed: int = 0
    device: str = "cpu"
    compile: bool | Literal["auto"] = "auto"
    cfg: Mapping[str, Any] | None = None  # the whole config, for an encoder or a network that names it
    # How much work there is, which decides whether compiling pays.
    env_steps: int = 0
    num_envs: int = 1
    collectors: int = 0
    # This process's part in it.
    learns: bool = True
    learners: int = 1
    learner_group: LearnerGroup | None = None  # those that share each update
    make_rng: Callable[[], np.random.Generator] | None = None  # by default, a generator from `seed`
    may_add_threads: bool = False
    precedes_task: bool = False  # it was taken from a task that had no config yet

    @classmethod
    def current(cls) -> Self:
        """That of the current task."""
        settings, coordinator, has_config = task.settings, task.coordinator, task.cfg is not None
        run, learns = settings.run, task.has_role(Role.LEARNER)
        return cls(
            seed=settings.seed,
            device=run.device,
            compile=run.compile,
            cfg=task.cfg,
            env_steps=run.env_steps if has_config else 0,
            num_envs=settings.env.num_envs,
            collectors=run.collectors,
            learns=learns,
            learners=run.learners,
            learner_group=coordinator.learners if isinstance(coordinator, Peer) and learns else None,
            make_rng=lambda: task.rng("policy"),  # a bound method would keep the task, and its replay, alive
            may_add_threads=has_config and run.processes == 1 and run.threads is None,
            precedes_task=not has_config,
        )

    def is_stale(self) -> bool:
        """Whether a task has since started, with a config that this therefore lacks."""
        return self.precedes_task and task.cfg is not None

    def new_rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed) if self.make_rng is None else self.make_rng()

    def add_threads_for(self, model: nn.Module) -> None:
        """A large model on the CPU is faster on several. The task puts their number back."""
        if self.may_add_threads and sum(weight.numel() for weight in model.parameters()) >= _WEIGHTS_WORTH_THREADS:
            torch.set_num_threads(min(usable_cores(), _MOST_THREADS))
