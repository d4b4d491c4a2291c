"""Showing a run's progress on stderr: a live bar in a terminal, and plain lines elsewhere."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from time import perf_counter
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from engine.config.schema import RunSettings, group
from engine.distributed.driver import Driver
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from engine.terminal import if_anyone_reads

_SECONDS_BETWEEN_DRAWS = 0.2
_PLAIN_LINES = 10


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit here, before the run has saved."""
        raise BrokenPipeError


class _Bar(Progress):
    footer: Sequence[str] = ()

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        yield from self.footer


class _ProgressBar:
    def __init__(self, cfg: Mapping[str, Any]) -> None:
        self._total = group(cfg, "run", RunSettings).env_steps
        self._unit = "updates" if cfg.get("data") else "steps"
        self._console = _Console(stderr=True, markup=False, highlight=False)
        columns = (BarColumn(20), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
        # Drawn from the training thread: a refresh thread would compete with it for the interpreter.
        self._bar = _Bar(*columns, console=self._console, auto_refresh=False, redirect_stdout=False)
        self._live = self._console.is_interactive
        self._returns: deque[float] = deque(maxlen=50)
        self._lags: deque[float] = deque(maxlen=50)
        self._eval_value: float | None = None
        self._drawn_at, self._lines = 0.0, 0

    def on_start(self, ctx: Context) -> None:
        # The rate is over the last few draws, so that a wait for the compiler does not drag it down for good.
        self._marks: deque[tuple[float, int]] = deque(maxlen=10 if self._live else 1)
        if self._live:
            self._row = self._bar.add_task("", total=self._total)
            self._bar.start()
            task.defer(self._stop)

    def __call__(self, ctx: Context) -> Iterator[None]:
        if not self._marks:
            self._marks.append((perf_counter(), ctx.env_step))
        yield
        self._returns.extend(ctx.metrics.get("collect/return", ()))
        self._lags.extend(ctx.metrics.get("policy_lag", ()))
        if ctx.eval_value is not None:
            self._eval_value = ctx.eval_value
        if self._live and perf_counter() - self._drawn_at > _SECONDS_BETWEEN_DRAWS:
            self._draw(ctx)
        elif not self._live and ctx.env_step * _PLAIN_LINES // self._total > self._lines:
            self._lines = ctx.env_step * _PLAIN_LINES // self._total
            with if_anyone_reads():
                self._console.print("  |  ".join([self._status(ctx), *self._roles()]), soft_wrap=True)

    def on_report(self, ctx: Context) -> None:
        self._eval_value = ctx.eval_value
        if self._live and self._marks:
            self._draw(ctx)
        self._stop()

    def _draw(self, ctx: Context) -> None:
        self._bar.footer = self._roles()
        with if_anyone_reads():
            self._bar.update(self._row, completed=ctx.env_step, description=self._status(ctx), refresh=True)
        self._drawn_at = perf_counter()

    def _stop(self) -> None:
        if self._bar.live.is_started:
            with if_anyone_reads():
                self._bar.stop()

    def _status(self, ctx: Context) -> str:
        (then, steps_then), now = self._marks[0], perf_counter()
        self._marks.append((now, ctx.env_step))
        parts = [f"{ctx.env_step:,} {self._unit}"]
        if ctx.env_step > steps_then:  # the first mark comes after the first iteration's steps
            rate = (ctx.env_step - steps_then) / (now - then)
            parts.append(f"{rate:,.0f}/s" if rate >= 1 else f"{rate:.2g}/s")
        if self._returns:
            parts.append(f"return {fmean(self._returns):.4g}")
        if self._eval_value is not None:
            parts.append(f"eval {self._eval_value:.4g}")
        if self._lags:
            parts.append(f"lag {fmean(self._lags):.3g}")
        return "  ".join(parts)

    def _roles(self) -> list[str]:
        """A line for each role: its processes' steps a second together, and the share of the time that they wait."""
        latest, lines = task.coordinator.rates if isinstance(task.coordinator, Driver) else {}, []
        for role in Role:
            if rates := [each for name, each in latest.items() if name.startswith(role)]:
                together = max if role is Role.LEARNER else sum  # every learner takes in every step
                steps = together(each["steps_per_second"] for each in rates)
                updates = f", {rate:,.0f} updates/s" if (rate := rates[0].get("updates_per_second")) else ""
                name = role if len(rates) == 1 else f"{len(rates)} {role}s"
                lines.append(f"{name} {steps:,.0f} steps/s{updates}, waits {fmean(r['waiting'] for r in rates):.0%}")
        return lines


@stage(roles=[Role.LEARNER])
def progress_bar(cfg: Mapping[str, Any]) -> Middleware:
    """Show the steps taken out of `run.env_steps`, their rate, and the latest returns. Offline, they are updates."""
    return _ProgressBar(cfg) if task.router.node_id == 0 else task.void()
