"""The task: a pipeline, the context it runs on, and the run's seed, folder and checkpoints."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from time import perf_counter
from typing import Any, Self, cast

import numpy as np
import torch

from engine.config.documents import merge
from engine.config.schema import EngineSettings
from engine.devices import repeatable_convolutions
from engine.envs.carried import Moments
from engine.errors import ConfigError, TreadleError
from engine.notices import Notices
from engine.precision import float32_by_default
from engine.runner.checkpointer import Checkpointer
from engine.runner.context import Context, fresh, own_fields, renew
from engine.runner.coordinator import Coordinator, counters_of
from engine.runner.declaration import Middleware, Void
from engine.runner.launch import Launch, current_launch
from engine.runner.pipeline import Pipeline
from engine.runner.placement import learner_device
from engine.runner.roles import Role, Router
from engine.runner.state import kept_fields, load_parts, stateful_parts
from engine.runner.wiring import Wiring
from engine.seeding import Generators, derive_seed, seed_globals

_current: ContextVar["Task | None"] = ContextVar("treadle_task", default=None)


class Task:
    """Runs its stages, in order, over and over, until one of them sets `finish`."""

    role = Role

    def __init__(self) -> None:
        self.cfg: Mapping[str, Any] | None = None
        self.settings = EngineSettings()
        self.ctx = Context()
        self.pipeline = Pipeline()
        self.router = Router()
        self.roles: set[Role] = set()
        self.coordinator = Coordinator(self.settings.run)
        self.finish = False
        self.follows_config = False  # its stages are those that the config's `recipe` and `stages` ask for
        self.run_dir: Path | None = None
        self.train_seconds = 0.0  # first step to last, without evaluation
        self._notices = Notices()
        self._launch = Launch()
        self.checkpointer = Checkpointer(self, self._launch)
        self._started = False
        self._initial: dict[str, Any] | None = None
        self._generators = Generators()
        self._cleanup = ExitStack()

    def start(
        self,
        cfg: Mapping[str, Any] | None = None,
        ctx: Context | None = None,
        out: str | PathLike[str] | None = None,
        resume: str | PathLike[str] | None = None,
    ) -> Self:
        """Seed the run and make this the current task; use it in a `with`.

        With a `cfg` or an `out`, `run` writes a run folder: `out`, or a new one under `runs/`. With `resume`, a run
        folder or one of its checkpoints, it goes on from there.
        """
        if self._started:
            raise TreadleError("This Task has been started before. Make a new Task(), or use engine.task.start().")
        launch = current_launch()
        if launch.importing:
            raise ConfigError(
                f"{launch.importing} starts a task as it is imported. Start it in main(), and call that only under "
                '`if __name__ == "__main__":`.'
            )
        launched = merge(cfg or {}, {"run": launch.run}) if launch.run else cfg
        self.settings = EngineSettings.of(launched)
        self.cfg, self._started = None if cfg is None else launched, True
        outer = None if _current.get() is self else _current.get()
        _current.set(outer)  # if starting fails, what is built later must not see this task's settings
        self.checkpointer = Checkpointer(self, launch, out, resume)
        self.ctx = self.ctx if ctx is None else ctx
        self._launch = launch
        self._take_place()
        self._cleanup.enter_context(launch.held())
        self.defer(_current.set, outer)
        _current.set(self)
        if cfg is not None:
            self._cleanup.enter_context(float32_by_default())
            seed_globals(derive_seed(self.settings.seed, "globals", self._seeding_node()))
            self.defer(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.settings.run.threads or 1)
            self._cleanup.enter_context(repeatable_convolutions())
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def use(self, middleware: Middleware) -> Self:
        if self._initial is not None:
            raise TreadleError("The task has begun to run, so its stages are fixed. Add them all before task.run().")
        self.pipeline.add(middleware)
        return self

    def void(self) -> Middleware:
        """A stage that does nothing, for a process whose role does not need the real one."""
        return Void()

    def add_role(self, role: Role | str) -> None:
        if self.coordinator.router.is_active and role not in self.roles:
            raise TreadleError(
                f"Node {self.router.node_id} was started as {' and '.join(sorted(self.roles))}, so it cannot be a "
                f"{Role(role)}. `treadle run` gives out the roles: take add_role out."
            )
        self.roles.add(Role(role))

    def has_role(self, role: Role | str) -> bool:
        """True too when no role is set: one process then does everything."""
        return not self.roles or role in self.roles

    def rng(self, purpose: str) -> np.random.Generator:
        """A new generator that depends on the seed, this process and what it is for. All learners get the same."""
        if not self._started:  # or whatever was built earlier in this process would shift the run's own streams
            purpose = f"before the start, {purpose}"
        return self._generators.new(self.settings.seed, f"@{self._seeding_node()}", purpose)

    def defer(self, cleanup: Callable[..., Any], *args: Any) -> None:
        """Call `cleanup(*args)` when the task's `with` block ends, however it ends."""
        self._cleanup.callback(cleanup, *args)

    def check(self) -> None:
        """Raise a WiringError if the stages do not fit together. `run` does this first."""
        given = {*own_fields(self.ctx), *vars(self.ctx), *self.ctx.kept}
        Wiring(given, self.roles, self.router.is_active, self.settings.run).check(self.pipeline)

    def run(self, max_step: int | None = None) -> None:
        """Iterate until a stage sets `finish`, or `max_step` times. In roles, only the lead learner returns from it."""
        if not self._started:
            raise TreadleError("The task is not started. Build and run it inside `with task.start(cfg):`.")
        if not self.pipeline.slots:
            raise TreadleError("The task has no stages. Add them with task.use(...).")
        outer = _current.set(self)
        try:
            if self._initial is None:
                self._prepare()
            while not self.coordinator.leads:
                self._iteration()
            with self.checkpointer.explaining():
                with self.checkpointer.at_the_end():
                    self._iterate(max_step)
                self.coordinator.finish(self)
                self.pipeline.notify("on_finish", self.ctx)
                self.pipeline.notify("on_report", self.ctx)  # apart, so that it sees what any on_finish logged
        finally:
            _current.reset(outer)

    @property
    def stopping(self) -> bool:
        """Whether the run is about to save and stop: a signal has come, or a worker has failed for good."""
        return self.checkpointer.interrupts.signal is not None or self.coordinator.failure is not None

    def wrapper_statistics(self) -> list[Moments] | None:
        """Of the wrappers that normalise training's observations, in whichever processes. None until they have come."""
        return self.coordinator.statistics(self)

    def evaluated(self, value: float) -> None:
        """The policy's present weights have this return. The run keeps those with the highest."""
        self.checkpointer.evaluated(value)

    def state_dict(self) -> dict[str, Any]:
        """This process's counters, kept fields and generators, and the state of each stage and shared object."""
        return {
            "counters": counters_of(self.ctx),
            "train_seconds": self.train_seconds,
            "kept": kept_fields(self.ctx, self._notices),
            "generators": self._generators.state_dict(),
            "parts": {name: part.state_dict() for name, part in stateful_parts(self.pipeline).items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self.ctx).update(state["counters"], **state["kept"])
        self.ctx.keep(*state["kept"])
        self.train_seconds = state["train_seconds"]
        load_parts(self.pipeline, state["parts"], all_of_them=self.coordinator.leads)
        self._generators.load_state_dict(state["generators"])

    def _take_place(self) -> None:
        """Take this process's roles, if the run has several."""
        coordinator = self.coordinator = self._launch.coordinator(self.settings.run)
        if not coordinator.router.is_active:
            return
        run, chosen = coordinator.run, self.roles
        self.roles, self.router, self.run_dir = coordinator.roles, coordinator.router, coordinator.run_dir
        for role in chosen:
            self.add_role(role)
        device = learner_device(run, self.router.index) if Role.LEARNER in self.roles else "cpu"
        self.settings.run = run.model_copy(update={"device": device})

    def _seeding_node(self) -> int | str:
        if self.has_role(Role.LEARNER):
            return 0
        return f"{'+'.join(sorted(self.roles))}-{self.router.index}/{self.router.restarts}"

    def _prepare(self) -> None:
        self.check()
        if idle := self.settings.run.idle_role_settings():
            raise ConfigError(
                f"run.{idle[0]} has no effect without processes to act on. Set run.collectors, or unset it."
            )
        if not self.follows_config and (key := _pipeline_key(self.cfg or {})):
            raise ConfigError(
                f"{key} would have no effect, since this script builds its own pipeline. Set {key}=null and add what "
                "you want with task.use, or run the config with treadle.train."
            )
        self.coordinator.connect(self)
        self._initial = {name: fresh(value) for name, value in vars(self.ctx).items() if name != "_metrics"}
        saved = self.checkpointer.open()
        self.coordinator.start(self, saved)
        self._launch.used = True
        if saved is not None and not self.coordinator.leads:
            self.load_state_dict(saved)
        self.pipeline.notify("on_start", self.ctx)
        if saved is not None:
            self._generators.load_state_dict(saved["generators"])  # again, since starting may have drawn from them
        self._generators.sealed = True
        self.coordinator.meet(self)
        for _, slot in self.pipeline.walk():
            slot.seconds = 0.0

    def _iterate(self, max_step: int | None) -> None:
        ctx = self.ctx
        last = None if max_step is None else ctx.total_step + self.checkpointer.still_to_do(max_step)
        evaluators = [slot for _, slot in self.pipeline.walk() if slot.active and slot.roles == {Role.EVALUATOR}]

        def clock() -> float:
            return perf_counter() - sum(slot.seconds for slot in evaluators)

        start = clock() - self.train_seconds
        while not (self.finish or self.stopping) and (last is None or ctx.total_step < last):
            before = ctx.env_step
            self._iteration()
            self.train_seconds = clock() - start
            self.checkpointer.save_if_due(before)

    def _iteration(self) -> None:
        assert self._initial is not None
        renew(self.ctx, self._initial)
        self.coordinator.begin_iteration(self)
        self.pipeline(self.ctx)
        self.ctx.total_step += 1
        self.coordinator.end_iteration(self)


def _pipeline_key(cfg: Mapping[str, Any]) -> str | None:
    """A script may keep something else of its own under one of these names."""
    stages = cfg.get("stages")
    parts = {"recipe": cfg.get("recipe")}
    parts |= {f"stages.{name}": stages[name] for name in stages} if isinstance(stages, Mapping) else {}
    return next(
        (key for key, part in parts.items() if isinstance(part, Mapping) and {"type", "kwargs"} <= {*part}), None
    )


def current_task() -> Task:
    """The task that this thread is building or running."""
    current = _current.get()
    if current is None:
        current = Task()
        _current.set(current)
    return current


class _CurrentTask:
    """Passes everything on to this thread's current task."""

    def start(self, *args: Any, **kwargs: Any) -> Task:
        current = current_task()
        return (Task() if current._started else current).start(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(current_task(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(current_task(), name, value)


task = cast(Task, _CurrentTask())
