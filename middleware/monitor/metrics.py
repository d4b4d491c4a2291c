"""Writing what stages log to `metrics.jsonl` and TensorBoard, and passing it on to the loggers."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from engine.checkpoint.run_folder import METRICS_FILE
from engine.config.schema import RunSettings, group
from engine.errors import ConfigError
from engine.files import write_whole
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import current_task, task
from middleware.monitor.loggers.group import LoggerGroup

Row = dict[str, float]

_REGRET = "info/regret"
AGENT_STEPS = "collect/agent_steps"


class _MetricsLogger:
    """Reads an iteration's numbers when the next begins, so that its place in the pipeline does not matter."""

    def __init__(self, cfg: Mapping[str, Any], sinks: tuple[Callable[[Row], Any], ...]) -> None:
        self._every, self._sinks = group(cfg, "run", RunSettings).log_every, sinks
        self._loggers, self._has_finished = LoggerGroup(cfg), False
        self._values: dict[str, list[float]] = {}
        self._unread: dict[str, list[float]] = {}
        self._counters: Row = {}
        self._due = False
        self._periods = 0
        self._regret = 0.0  # in the rows written so far
        self._agent_steps = 0
        self._bytes, self._seconds = 0, 0.0  # of the file and of the run, before this process
        self._start: float | None = None
        self._mark = 0, 0.0  # the steps and the seconds of training, as of the latest row

    def on_new_run(self, ctx: Context) -> None:
        self._loggers.build()

    def on_start(self, ctx: Context) -> None:
        folder = task.run_dir
        if folder is None:
            raise ConfigError("metrics_logger needs a run folder. Start the task with task.start(cfg).")
        path = folder / METRICS_FILE
        if path.exists():  # rows after the checkpoint are about to be made again
            kept = path.read_bytes()[: self._bytes]
            write_whole(path, kept[: kept.rfind(b"\n") + 1])
        else:
            path.unlink(missing_ok=True)  # a link to nothing would have this write elsewhere
        self._file = path.open("ab")
        # TensorBoard's own file writer works in a thread, where a full or lost disk would end in a traceback.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._events = RecordWriter((folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}").open("xb"))
        self._add_event(file_version="brain.Event:2")
        restart = SessionLog(status=SessionLog.START)  # TensorBoard drops earlier events from this step on
        self._add_event(step=ctx.env_step + 1, session_log=restart)
        self._unread, self._start = ctx.metrics, time.perf_counter()
        self._task, self._mark = current_task(), self._mark if self._mark[0] else (ctx.env_step, task.train_seconds)
        task.defer(self._close)
        self._loggers.start(folder)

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
        self._has_finished = True

    def state_dict(self) -> dict[str, Any]:
        names = {**self._values, **self._unread}
        values = {name: np.array([*self._values.get(name, ()), *self._unread.get(name, ())]) for name in names}
        size = self._bytes if self._start is None else self._file.tell()
        progress = {"counters": self._counters, "due": self._due, "periods": self._periods, "regret": self._regret}
        progress |= {"agent_steps": self._agent_steps, "mark": self._mark, "loggers": self._loggers.state_dict()}
        return {"values": values, "bytes": size, "seconds": self._elapsed(), **progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._values = {name: values.tolist() for name, values in state["values"].items()}
        self._counters, self._due, self._periods = state["counters"], state["due"], state["periods"]
        self._bytes, self._seconds = state["bytes"], state["seconds"]
        self._regret, self._agent_steps = state.get("regret", 0.0), state.get("agent_steps", 0)
        self._mark, self._loggers.states = state.get("mark", self._mark), dict(state.get("loggers", {}))

    def _elapsed(self) -> float:
        return self._seconds + (0 if self._start is None else time.perf_counter() - self._start)

    def _read(self, write: bool) -> None:
        for name, values in self._unread.items():
            self._values.setdefault(name, []).extend(values)
        self._unread = {}
        if write and self._values:
            means = {name: sum(values) / len(values) for name, values in self._values.items()}
            if _REGRET in self._values:
                self._regret = means["cumulative_regret"] = self._regret + sum(self._values[_REGRET])
            if means.pop(AGENT_STEPS, None) is not None:
                self._agent_steps = means["agent_step"] = self._agent_steps + round(sum(self._values[AGENT_STEPS]))
            self._values = {}
            self._write({**self._counters, "seconds": round(self._elapsed(), 3), **self._rate(), **means})

    def _rate(self) -> Row:
        """Since the latest row, and without evaluation."""
        before, self._mark = self._mark, (int(self._counters.get("env_step", 0)), self._task.train_seconds)
        steps, seconds = self._mark[0] - before[0], self._mark[1] - before[1]
        return {"steps_per_second": round(steps / seconds, 3)} if steps > 0 and seconds > 0 else {}

    def _write(self, row: Row) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._file.write(f"{json.dumps(finite)}\n".encode())
        self._file.flush()
        summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in row.items()])
        self._add_event(step=int(row["env_step"]), summary=summary)
        self._loggers.log(row)
        for sink in self._sinks:
            sink(row)

    def _add_event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()

    def _close(self) -> None:
        try:
            with suppress(OSError), self._file, closing(self._events):  # a full disk has been reported by now
                self._read(write=True)
        finally:
            self._loggers.close(self._has_finished)


@stage(roles=[Role.LEARNER])
def metrics_logger(cfg: Mapping[str, Any], *sinks: Callable[[Row], Any]) -> Middleware:
    """Write the means of what was logged, every `run.log_every` steps and at each evaluation.

    Each row goes to `metrics.jsonl`, to TensorBoard, and as a dict to the loggers of `log.to` and to each of `sinks`.
    If `env.info_keys` has `regret`, rows also hold its sum over the whole run, `cumulative_regret`.
    """
    return _MetricsLogger(cfg, sinks) if task.router.node_id == 0 else task.void()
