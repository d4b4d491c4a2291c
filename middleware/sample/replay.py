"""Stages that fill replay and draw from it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from engine.config.schedules import value_at
from engine.config.schema import ReplaySettings, RunSettings, group, setting
from engine.data.columns import Columns
from engine.data.transfers import batch_in_one_place
from engine.devices import choose_device
from engine.errors import TreadleError
from engine.notices import Notices
from engine.replay.buffer import ReplayBuffer
from engine.replay.sequences import Sequences
from engine.runner.context import Context, peek, set_lazy
from engine.runner.declaration import Middleware
from engine.runner.marks import FRESH_DATA, Mark
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from policies.q_learning.settings import SequenceSettings


class _Pusher:
    def __init__(self, buffer_: ReplayBuffer) -> None:
        self._buffer = buffer_
        self._listeners: list[Middleware] = []

    def on_start(self, ctx: Context) -> None:
        self._listeners = task.pipeline.listeners("before_store", self)

    def pushed_replay(self, ctx: Context) -> ReplayBuffer:
        """For a stage that looks back over the latest steps."""
        return self._buffer

    def __call__(self, ctx: Context) -> None:
        for before_store in self._listeners:
            before_store(ctx)
        if (trajectories := peek(ctx, "trajectories")) is not None:
            self._buffer.push(trajectories)
        if ctx.episodes is not None:
            self._buffer.push_episodes(ctx.episodes)


@stage(roles=[Role.LEARNER], reads=[FRESH_DATA], adds=Mark.STORED)
def data_pusher(cfg: Mapping[str, Any], buffer_: ReplayBuffer) -> Middleware:
    """Copy `ctx.trajectories` or `ctx.episodes` into replay, after calling each stage's `before_store(ctx)`."""
    _apply_replay_settings(cfg, buffer_)
    return _Pusher(buffer_)


def replay_device(cfg: Mapping[str, Any]) -> torch.device | None:
    """Where replay is to be kept. None for the host."""
    device = choose_device(group(cfg, "replay", ReplaySettings).device or task.settings.run.device)
    return None if device.type == "cpu" else device


class Sampler:
    """Draws `ctx.train_data`, and once the later stages have run gives replay the errors that training found.

    A subclass overrides `draw`, and `lacking` if it needs more than a batch of rows.
    """

    draws_on_device = True  # if false, replay stays on the host, and `device` is None

    def __init__(self, cfg: Mapping[str, Any], buffer_: ReplayBuffer) -> None:
        self.buffer, self.rng = buffer_, task.rng("sampler")
        self.batch_size = setting(cfg, "policy.learn.batch_size")
        self.nstep = setting(cfg, "policy.nstep", 1)
        self._warmup = setting(cfg, "policy.learn.warmup_steps", 0)
        beta = _apply_replay_settings(cfg, buffer_).beta
        self._beta = [[0, 0.4], [group(cfg, "run", RunSettings).env_steps, 1.0]] if beta is None else beta
        self._notices = Notices()
        self.device = replay_device(cfg) if self.draws_on_device else None
        if self.device is not None:
            buffer_.keep_on(self.device)
        if self.batch_size > buffer_.size:
            raise TreadleError(
                f"replay.size is {buffer_.size}, so it can never fill a batch of {self.batch_size}. "
                "Raise it, or lower policy.learn.batch_size."
            )

    def __call__(self, ctx: Context) -> Iterator[None] | None:
        ctx.train_data = None
        if ctx.env_step < self._warmup and self.buffer.rings.pushed.sum() < self._warmup:
            lacking: str | None = f"the first {self._warmup} steps (policy.learn.warmup_steps)"
        else:
            lacking = self.lacking()
        if lacking:
            self._notices.warn(f"Replay has too little data, so training waits for {lacking}.")
            return None
        prioritized = self.buffer.prioritized
        beta = value_at(self._beta, ctx.env_step) if prioritized else 1.0
        set_lazy(ctx, "train_data", self.draw(beta), batch_in_one_place)
        return self._write_back(ctx) if prioritized else None

    def lacking(self) -> str | None:
        """What must be in replay before a batch can be drawn, if it is not there yet."""
        enough = min(self.batch_size, self._warmup or self.batch_size)  # rows are drawn with replacement
        return f"a batch of {enough} rows" if len(self.buffer) < enough else None

    def draw(self, beta: float) -> Columns:
        """One batch. `beta` is the exponent of prioritised replay's weights."""
        starts = self.buffer.draw(self.batch_size, self.rng)
        if self.buffer.sequences is not None:
            return self.buffer.gather_sequences(starts, beta, self.device)
        length = None if self.nstep == 1 or self.buffer.folded else self.nstep
        return self.buffer.gather(starts, length, beta, self.device)

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]

    def _write_back(self, ctx: Context) -> Iterator[None]:
        yield
        if ctx.train_output is None:
            return
        if "priority" not in ctx.train_output:
            raise TreadleError(
                "Replay is prioritised, but the policy's loss gives no error per row. "
                "Return Loss(value, priorities=...), or set replay.prioritized=false."
            )
        if "row_id" not in ctx.train_output:
            raise TreadleError("Replay is prioritised, but the trained batch has lost its column row_id. Keep it.")
        row_ids = ctx.train_output["row_id"]
        self.buffer.update_priorities(row_ids[:, 0] if self.buffer.sequences else row_ids, ctx.train_output["priority"])


@stage(roles=[Role.LEARNER], writes=["train_data"], adds=Mark.REPLAYED)
def replay_sampler(cfg: Mapping[str, Any], buffer_: ReplayBuffer) -> Middleware:
    """Draw `policy.learn.batch_size` rows into `ctx.train_data`; windows of them if `policy.nstep` is over 1.

    With `policy.sequence` it draws that many sequences, as [batch, burn_in + length + nstep - 1].
    """
    return Sampler(cfg, buffer_)


def _apply_replay_settings(cfg: Mapping[str, Any], buffer_: ReplayBuffer) -> ReplaySettings:
    settings = group(cfg, "replay", ReplaySettings)
    if settings.prioritized:
        buffer_.prioritize(settings.alpha)
    if (given := setting(cfg, "policy.sequence", None)) is not None:
        sequence = SequenceSettings.check(given, "policy.sequence")
        stride = max(round(sequence.length * (1 - sequence.overlap)), 1)
        buffer_.cut_into(Sequences(sequence.length, stride, sequence.burn_in, setting(cfg, "policy.nstep", 1) - 1))
    return settings
