"""Sharing out a folder's runs: among processes of this machine, or over a Ray cluster."""

import logging
import multiprocessing
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

from engine.config.schema import RunSettings
from engine.environ import cores_shared_by
from engine.errors import TreadleError, WorkerError
from engine.extras import import_extra
from engine.notices import log
from engine.signals import blocked_in_spawned_children, end_with_parent, leave_to_parent
from treadle.experiments.trials import Train, how_to_go_on, result_of, runs_belong_to

Work = Callable[[Train], None]  # claims runs and trains them, until none is left


def share(
    work: Work, folder: Path, runs: int, jobs: int | None, cluster: RunSettings | None = None, progress: bool = False
) -> None:
    """Call `work` `jobs` times at once. By default that is once, or as many times as the cluster has room for.

    `progress` is shown only where runs are trained one at a time, here.
    """
    if cluster is None:
        _in_processes(work, folder, min(jobs or 1, runs), progress)
        return
    import_extra("ray", "run.cluster", "ray")
    from treadle.experiments.ray_jobs import on_ray

    on_ray(work, folder, cluster, runs, jobs)


def _in_processes(work: Work, folder: Path, jobs: int, progress: bool) -> None:
    spawn, others = multiprocessing.get_context("spawn"), list[BaseProcess]()
    with ExitStack() as stack:
        for _ in range(jobs - 1):
            others.append(spawn.Process(target=_work_beside, args=(work, folder, jobs)))
            with blocked_in_spawned_children():
                others[-1].start()
            stack.callback(others[-1].join)
            stack.callback(others[-1].terminate)
        _work_here(work, folder, jobs, progress and not others)
        for other in others:
            other.join()
        if any(other.exitcode for other in others):
            raise WorkerError(f"One of the {jobs} processes failed: {how_to_go_on(folder)}.")


def _work_here(work: Work, folder: Path, jobs: int, progress: bool = False) -> None:
    with runs_belong_to(folder), cores_shared_by(jobs):
        work(partial(result_of, progress=progress))


def _work_beside(work: Work, folder: Path, jobs: int) -> None:
    end_with_parent()
    leave_to_parent([signal.SIGINT])  # which passes it on as SIGTERM
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        with suppress(KeyboardInterrupt):
            _work_here(work, folder, jobs)
    except TreadleError as error:
        sys.exit(f"Error: {error}")
