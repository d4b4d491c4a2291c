"""Spreading a study's runs over Ray. Each trains in an actor, and its folder here is kept up to date."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import ray
from ray.actor import ActorHandle

from engine.config.documents import for_pickling
from engine.config.schema import RunSettings
from engine.distributed.local import import_path
from engine.distributed.ray_connection import RayConnection
from engine.distributed.transport import thread_limits
from engine.errors import ConfigError, WorkerError
from engine.notices import log
from treadle.config.typed import Config
from treadle.experiments import mirror
from treadle.experiments.ray_run import Report, RunActor
from treadle.experiments.trials import Outcome, ShouldStop, Train, finished, how_to_go_on


def on_ray(work: Callable[[Train], None], folder: Path, run: RunSettings, runs: int, jobs: int | None) -> None:
    with closing(RayConnection(str(run.cluster))) as connection:
        needs = _needs(run)
        count = min(jobs or runs, runs, _room(needs))
        log.info(f"Ray trains {count} of the runs at a time.")
        with ThreadPoolExecutor(count) as threads, ExitStack() as stack:
            places = [stack.enter_context(closing(_Job(connection, run, needs, folder))) for _ in range(count)]
            for ended in as_completed(threads.submit(place.do, work) for place in places):
                ended.result()


def _needs(run: RunSettings) -> dict[str, int]:
    wants_gpu = run.device.startswith("cuda") or (run.device == "auto" and "GPU" in ray.cluster_resources())
    return {"CPU": run.threads or 1, **({"GPU": 1} if wants_gpu else {})}


def _room(needs: dict[str, int]) -> int:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if room := sum(int(min(node.get(name, 0) // amount for name, amount in needs.items())) for node in nodes):
        return room
    wanted = " and ".join(f"{amount} {name}" for name, amount in needs.items())
    raise ConfigError(f"run.cluster: no node has the {wanted} that a run needs. Change run.threads or run.device.")


class _Job:
    """One actor, which is replaced if it is lost."""

    def __init__(self, connection: RayConnection, run: RunSettings, needs: dict[str, int], folder: Path) -> None:
        self._connection, self._run, self._needs, self._folder = connection, run, needs, folder
        self._actor: ActorHandle | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def do(self, work: Callable[[Train], None]) -> None:
        with closing(self):  # so that a job that waits for room gets this one's
            work(self._train)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._actor is not None:
                ray.kill(self._actor)

    def _train(self, cfg: Config, run_dir: Path, should_stop: ShouldStop | None) -> Outcome:
        if cfg.run.cluster:
            raise ConfigError("run.cluster spreads whole runs here, so it cannot also place the roles of this one.")
        losses = 0
        while (outcome := finished(run_dir)) is None:
            actor = self._started()
            try:
                _follow(actor, cfg, run_dir, should_stop)
            except ray.exceptions.RayError as error:
                self._actor, losses = None, losses + 1
                if self._is_closed or losses > self._run.restarts:
                    raise WorkerError(f"Ray lost the run {run_dir}: {how_to_go_on(self._folder)}.\n{error}") from None
                log.warning(f"Ray lost the run {run_dir}. Resuming it ({losses} of {self._run.restarts}).")
        return outcome

    def _started(self) -> ActorHandle:
        with self._lock:
            if self._is_closed:
                raise WorkerError("The study has been stopped.")
            if self._actor is None:
                actor: Any = ray.remote(RunActor).options(
                    num_cpus=self._needs["CPU"],
                    num_gpus=self._needs.get("GPU", 0),
                    scheduling_strategy="SPREAD",
                    runtime_env={"env_vars": thread_limits(self._needs["CPU"])},
                )
                self._actor = actor.remote(self._connection.environment, *self._code())
            return self._actor

    def _code(self) -> tuple[list[str], str | None]:
        """Where the actor finds the user's modules, and the folder to work in if that is not Ray's copy."""
        if self._run.cluster == "local":
            return import_path(), str(Path.cwd())
        uploaded, entries = self._connection.uploaded, [Path(entry).resolve() for entry in import_path()]
        return [str(each.relative_to(uploaded)) for each in entries if uploaded and each.is_relative_to(uploaded)], None


def _follow(actor: Any, cfg: Config, run_dir: Path, should_stop: ShouldStop | None) -> None:
    report: Report = ray.get(actor.start.remote(for_pickling(cfg), mirror.Watcher(run_dir).changes()))
    while report.error is None:
        mirror.apply(report.changes, run_dir)
        if report.row is None:
            return
        report = ray.get(actor.answer.remote(should_stop is not None and should_stop(report.row)))
    raise report.error
