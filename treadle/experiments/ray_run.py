"""The Ray actor that trains a study's runs, one at a time, on another machine's disk."""

import logging
import os
import queue
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from engine.config.documents import to_easydict
from engine.environ import cores_shared_by, restore_environment, usable_cores
from engine.errors import TreadleError, WorkerError
from engine.notices import log
from treadle.experiments import mirror
from treadle.experiments.metrics import RETURN
from treadle.experiments.trials import result_of

_SECONDS_BETWEEN_REPORTS = 30


class Report(NamedTuple):
    changes: mirror.Changes
    row: dict[str, float] | None = None  # None once the run has ended
    error: Exception | None = None


class RunActor:
    """The run has a thread of its own, and waits at each report until the driver says whether to go on."""

    def __init__(self, environment: Mapping[str, str | None], import_path: Sequence[str], folder: str | None) -> None:
        restore_environment(environment)
        if folder is not None:
            os.chdir(folder)
        sys.path += [entry for entry in map(os.path.abspath, import_path) if entry not in sys.path]
        log.addHandler(logging.StreamHandler())  # which Ray shows on the driver
        log.setLevel(logging.INFO)
        self._reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._reported_at = 0.0

    def start(self, settings: Mapping[str, object], files: mirror.Changes) -> Report:
        threading.Thread(target=self._train, args=(settings, files), daemon=True).start()
        return self._reports.get()

    def answer(self, should_stop: bool) -> Report:
        self._answers.put(should_stop)
        return self._reports.get()

    def _train(self, settings: Mapping[str, object], files: mirror.Changes) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="treadle-") as place, cores_shared_by(usable_cores()):
                mirror.apply(files, run_dir := Path(place))
                (watcher := mirror.Watcher(run_dir)).changes()  # which the driver has already
                result_of(to_easydict(settings), run_dir, partial(self._report, watcher))
                last = Report(watcher.changes())
        except (TreadleError, WorkerError) as error:
            last = Report(mirror.Changes({}), error=error)
        except BaseException:  # the driver would otherwise wait for ever
            last = Report(mirror.Changes({}), error=WorkerError(f"A run failed on Ray.\n{traceback.format_exc()}"))
        self._reports.put(last)

    def _report(self, watcher: mirror.Watcher, row: dict[str, float]) -> bool:
        """Rows come between iterations, when no checkpoint is half written."""
        if RETURN not in row and monotonic() - self._reported_at < _SECONDS_BETWEEN_REPORTS:
            return False
        self._reports.put(Report(watcher.changes(), row))
        self._reported_at = monotonic()
        return self._answers.get()
