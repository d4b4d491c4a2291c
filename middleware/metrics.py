"""Writing what stages log to `metrics.jsonl` and TensorBoard."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from engine.config.schema import RunSettings, group
from engine.errors import ConfigError
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.roles import Role
from engine.runner.run_folder import METRICS_FILE
from engine.runner.stage import stage
from engine.runner.task import task

Row = dict[str, float]


class _MetricsLogger:
    """Reads an iteration's numbers when the next begins, so that its place in the pipeline does not matter."""

    def __init__(self, cfg: Mapping[str, Any], sinks: tuple[Callable[[Row], Any], ...]) -> None:
        self._every, self._sinks = group(cfg, "run", RunSettings).log_every, sinks
        self._values: dict[str, list[float]] = {}
        self._unread: dict[str, list[float]] = {}
        self._counters: Row = {}
        self._due = False
        self._periods = 0

    def on_start(self, ctx: Context) -> None:
        folder = task.run_dir
        if folder is None:
            raise ConfigError("metrics_logger needs a run folder. Start the task with task.start(cfg).")
        self._file = (folder / METRICS_FILE).open("a", encoding="utf-8", buffering=1)
        self._events = EventFileWriter(str(folder))
        self._start = time.perf_counter()
        task.defer(self._close)

    def __call__(self, ctx: Context) -> Iterator[None]:
        self._read(write=self._due)
        self._unread = ctx.metrics
        try:
            yield
        finally:
            self._counters = {"env_step": ctx.env_step, "train_iter": ctx.train_iter, "env_episode": ctx.env_episode}
        periods = ctx.env_step // self._every
        self._due, self._periods = ctx.eval_value is not None or periods != self._periods, periods

    def on_report(self, ctx: Context) -> None:
        self._read(write=True)

    def _read(self, write: bool) -> None:
        for name, values in self._unread.items():
            self._values.setdefault(name, []).extend(values)
        self._unread = {}
        if write and self._values:
            means = {name: sum(values) / len(values) for name, values in self._values.items()}
            self._values = {}
            self._write({**self._counters, "seconds": round(time.perf_counter() - self._start, 3), **means})

    def _write(self, row: Row) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._file.write(json.dumps(finite) + "\n")
        summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in row.items()])
        self._events.add_event(Event(wall_time=time.time(), step=int(row["env_step"]), summary=summary))
        for sink in self._sinks:
            sink(row)

    def _close(self) -> None:
        with self._file, closing(self._events):
            self._read(write=True)


@stage(roles=[Role.LEARNER])
def metrics_logger(cfg: Mapping[str, Any], *sinks: Callable[[Row], Any]) -> Middleware:
    """Write the means of what was logged, every `run.log_every` steps and at each evaluation.

    Each row goes to `metrics.jsonl`, to TensorBoard, and as a dict to each of `sinks`.
    """
    return _MetricsLogger(cfg, sinks) if task.router.node_id == 0 else task.void()
