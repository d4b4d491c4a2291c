"""A task's side of its run folder: making or reopening it, and saving when that is due or asked for."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine import checkpoint
from engine.checkpoint.manager import CheckpointManager
from engine.checkpoint.run_folder import create_run_folder, locate, lock_run_folder
from engine.config.documents import plain
from engine.errors import ConfigError
from engine.notices import log
from engine.runner.coordinator import counters_of
from engine.runner.interrupts import CutShort, Interrupts
from engine.runner.launch import Launch
from engine.runner.roles import Role
from engine.runner.state import compare_stages, stage_names, stateful_parts
from engine.shell import quoted

if TYPE_CHECKING:
    from engine.runner.task import Task


class Checkpointer:
    """`out` and `resume` are the task's own, and those of `launch` come first. With no folder it does nothing."""

    def __init__(self, task: "Task", launch: Launch, out: Any = None, resume: Any = None) -> None:
        if (launch.resume or resume) and (launch.out or (out and not launch.resume)):
            raise ConfigError("A resumed run stays in its own folder, so it takes no `out`. Copy the folder first.")
        self.interrupts = Interrupts()
        self._task, self._launch = task, launch
        self._out, self._resume = launch.out or out, launch.resume or resume
        self._manager: CheckpointManager | None = None
        self._resumed_iterations = 0  # made by earlier processes, and yet to be counted against a `max_step`

    def open(self) -> Mapping[str, Any] | None:
        """Returns the state that this process goes on from, if there is one. The lead has loaded its own by then."""
        task, run = self._task, self._task.settings.run
        if not task.coordinator.leads:
            return task.coordinator.given_state()
        if self._resume is not None:
            task.run_dir, chosen = locate(Path(self._resume).resolve())
            lock_run_folder(task.run_dir, task.defer)
            self._manager = CheckpointManager(task.run_dir, run)
            if (state := self._manager.resume(chosen, task.cfg, self._load)) is None:
                self._begin_new_run()
            return state
        self._begin_new_run()
        if (task.cfg is not None or self._out is not None) and task.has_role(Role.LEARNER):
            checkpoint.split_state(task.state_dict())  # refuse now what could not be saved at the end
            task.run_dir = create_run_folder(self._out and Path(self._out), run.name, task.cfg, task.defer)
            self._manager = CheckpointManager(task.run_dir, run)
        return None

    def still_to_do(self, iterations: int) -> int:
        done = min(self._resumed_iterations, iterations)
        self._resumed_iterations -= done
        return iterations - done

    def explaining(self) -> AbstractContextManager[None]:
        return self._manager.explaining(self._how_to_go_on()) if self._manager else nullcontext()

    @contextmanager
    def at_the_end(self) -> Iterator[None]:
        """Save when the iterations inside are over. If a signal or a worker ended them, that then takes its course."""
        task = self._task
        with self.interrupts.held_back() if self._manager else nullcontext():
            with suppress(CutShort):
                yield
            self._save()
        if task.stopping and self._manager:
            log.warning(f"Saved at step {task.ctx.env_step:,}. {self._how_to_go_on()}")
        if task.coordinator.failure is not None:
            raise task.coordinator.failure
        if task.stopping:
            self.interrupts.stop()

    def save_if_due(self, steps_before: int) -> None:
        task = self._task
        if (
            self._manager
            and self._manager.is_due(steps_before, task.ctx.env_step)
            and not (task.finish or task.stopping)
        ):
            self._save()

    def evaluated(self, value: float) -> None:
        parts = stateful_parts(self._task.pipeline)
        policies = {name: part.state_dict() for name, part in parts.items() if name.partition("#")[0] == "policy"}
        state = {"counters": counters_of(self._task.ctx), "eval_return": value, "parts": policies}
        self._task.coordinator.evaluated(self._task, state | self._statistics())

    def keep_if_best(self, state: Mapping[str, Any]) -> None:
        if self._manager is not None and state["parts"]:
            task = self._task
            self._manager.keep_if_best({**state, "train_seconds": task.train_seconds, "config": plain(task.cfg)})

    def _how_to_go_on(self) -> str:
        launch = self._launch
        command = "train" if launch.is_recipe else f"run {quoted(launch.script or 'SCRIPT')}"
        return launch.how_to_go_on or f"To go on: treadle {command} --resume {quoted(str(self._task.run_dir))}"

    def _begin_new_run(self) -> None:
        task = self._task
        if task.settings.run.init_from is not None and "warm_starter" not in stage_names(task.pipeline):
            raise ConfigError("run.init_from would have no effect. Add the stage warm_starter(cfg, policy).")
        task.pipeline.notify("on_new_run", task.ctx)

    def _save(self) -> None:
        if self._manager is not None:
            task = self._task
            coordinator = task.coordinator.state_dict(task)
            task.pipeline.notify("on_save", task.ctx)
            origin = {"config": plain(task.cfg), "stages": stage_names(task.pipeline)}
            self._manager.save({**task.state_dict(), "crew": coordinator, **origin, **self._statistics()})

    def _statistics(self) -> dict[str, Any]:
        """For a loaded agent, which has no environments of training's to read them from."""
        return {"statistics": found} if (found := self._task.wrapper_statistics()) else {}

    def _load(self, state: Mapping[str, Any]) -> None:
        compare_stages(self._task.pipeline, state["stages"], strict=self._launch.is_recipe)
        self._task.load_state_dict(state)
        self._resumed_iterations = self._task.ctx.total_step
