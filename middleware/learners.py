"""Stages that prepare batches and train on them."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from engine.config.schema import setting
from engine.data.batch import make_batch, to_arrays
from engine.data.columns import row_count, take
from engine.data.layouts import last_of_stream, stream_rows
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.pipeline import Pipeline
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from engine.runner.wiring import Wiring
from middleware import flow
from policies.contract import Policy


def _wire_postprocessor(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    name = flow.collected_field(wiring)
    source, policy = wiring.read(name), arguments["policy"]
    if policy.trains_on != "replay" and flow.FOLDED in source.marks:
        wiring.refuse(
            f"sums over ctx.{name}, whose rewards {source.marks[flow.FOLDED]} has summed already",
            f"Take {source.marks[flow.FOLDED]} out.",
        )
    if policy.trains_on == "episodes" and flow.FRAGMENTS in source.marks:
        wiring.refuse(
            f"gets fragments in ctx.{name}, but {type(policy).__name__} needs whole episodes",
            f"Use EpisodeCollector in place of {source.marks[flow.FRAGMENTS]}.",
        )
    wiring.write("train_data", flow.POSTPROCESSED, source=source)


@stage(roles=[Role.LEARNER], wire=_wire_postprocessor)
def postprocessor(cfg: Mapping[str, Any], policy: Policy) -> Middleware:
    """Make fresh data into the rows of `ctx.train_data`, with the columns that the policy adds (GAE, returns).

    Rows run through one environment or episode after another, and the column `cut` marks the last of each.
    """

    def postprocess(ctx: Context) -> None:
        name, batch = flow.collected(ctx)
        if batch is None:
            return
        rows, stream = stream_rows(to_arrays(batch), flow.TIME_AXIS[name])
        if len(stream):
            rows["cut"] = last_of_stream(stream)
            ctx.train_data = policy.postprocess_trajectory(make_batch(rows))

    return postprocess


class _Trainer:
    def __init__(self, cfg: Mapping[str, Any], policy: Policy) -> None:
        self._policy, self._rng = policy, task.rng("minibatches")
        self._epochs = setting(cfg, "policy.learn.epochs", None)
        self._batch_size = setting(cfg, "policy.learn.batch_size", None)

    def on_start(self, ctx: Context) -> None:
        self._policy.prepare()

    def __call__(self, ctx: Context) -> None:
        if ctx.train_data is None:
            return
        self._policy.advance(ctx.env_step)
        if self._epochs is None:
            output = self._learn(ctx, ctx.train_data)
        else:
            for _ in range(self._epochs):
                updates = [self._learn(ctx, minibatch) for minibatch in self._minibatches(ctx.train_data)]
            output = {name: fmean(u[name] for u in updates if name in u) for name in updates[-1] if name != "priority"}
        self._policy.end_training_pass(output)
        ctx.train_output = output
        for name, value in output.items():
            if name != "priority":
                ctx.log(f"train/{name}", value)

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]

    def _learn(self, ctx: Context, batch: Any) -> dict[str, Any]:
        output = self._policy.learn_on_batch(batch)
        ctx.train_iter += 1
        return output

    def _minibatches(self, batch: Any) -> list[Any]:
        if self._batch_size is None or self._batch_size >= len(batch["reward"]):
            return [batch]
        rows = to_arrays(batch)
        order = self._rng.permutation(row_count(rows))
        return [take(rows, order[start : start + self._batch_size]) for start in range(0, len(order), self._batch_size)]


def _wire_trainer(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    policy = arguments["policy"]
    name, replays = type(policy).__name__, policy.trains_on == "replay"
    source = "replay_sampler(cfg, buffer_)" if replays else "postprocessor(cfg, policy)"
    batch = wiring.read("train_data", f"Put {source} before it.")
    if flow.REPLAYED in batch.marks and not replays:
        wiring.refuse(
            f"gets ctx.train_data from replay, but {name} trains on fresh {policy.trains_on}",
            f"Use {source} in place of {batch.marks[flow.REPLAYED]}.",
        )
    if flow.WINDOWS in batch.marks and batch.certain:
        wiring.refuse(
            f"gets windows of policy.nstep rows in ctx.train_data from {batch.marks[flow.WINDOWS]}, but {name} "
            "trains on single rows",
            "Put nstep_reward_enhancer(cfg) before it, or set policy.nstep=1.",
        )
    nstep = setting(arguments["cfg"], "policy.nstep", 1)
    if nstep > 1 and flow.POSTPROCESSED in batch.marks and flow.FOLDED not in batch.marks and batch.certain:
        wiring.refuse(
            f"gets one-step rows in ctx.train_data, though policy.nstep is {nstep}",
            f"Put nstep_reward_enhancer(cfg) before {batch.marks[flow.POSTPROCESSED]}, or set policy.nstep=1.",
        )
    if flow.REWARDED in wiring.notes and flow.REWARDED not in batch.marks and batch.certain:
        wiring.refuse(
            f"gets ctx.train_data without the rewards of {wiring.notes[flow.REWARDED]}",
            f"Put {wiring.notes[flow.REWARDED]} after {batch.writer}.",
        )
    batch.marks[flow.TRAINED_ON] = wiring.slot.name


@stage(roles=[Role.LEARNER], writes=["train_output"], wire=_wire_trainer)
def trainer(cfg: Mapping[str, Any], policy: Policy) -> Middleware:
    """Train on `ctx.train_data`: one update, or `policy.learn.epochs` passes in shuffled minibatches."""
    return _Trainer(cfg, policy)


class _UpdateLoop:
    def __init__(self, cfg: Mapping[str, Any], stages: tuple[Middleware, ...]) -> None:
        self.pipeline = Pipeline(stages)
        self._ratio = setting(cfg, "policy.learn.updates_per_step")
        self._warmup = setting(cfg, "policy.learn.warmup_steps", 0)
        self._env_step = 0
        self._owed = 0.0

    def __call__(self, ctx: Context) -> None:
        if ctx.env_step > self._warmup:
            self._owed += (ctx.env_step - self._env_step) * self._ratio
        self._env_step = ctx.env_step
        rounds = math.floor(self._owed + 1e-9)  # ten steps at 0.1 are one update, whatever the rounding
        self._owed -= rounds
        if not rounds:
            self.pipeline.notify("on_skipped", ctx)
        for _ in range(rounds):
            ctx.train_data = ctx.train_output = None
            self.pipeline(ctx)

    def state_dict(self) -> dict[str, Any]:
        return {"env_step": self._env_step, "owed": self._owed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._env_step, self._owed = state["env_step"], state["owed"]


def _wire_loop(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    flow.needs_env_steps(wiring, "makes its updates in proportion to environment steps")
    if not arguments["stages"]:
        wiring.refuse("has no stages to repeat", "Pass it a sampler and a trainer.")
    # A void loop has no pipeline, but every process checks the whole wiring.
    wiring.visit(wiring.slot.inner or Pipeline(arguments["stages"]))


@stage(roles=[Role.LEARNER], wire=_wire_loop)
def update_loop(cfg: Mapping[str, Any], *stages: Middleware) -> Middleware:
    """Run `stages` `policy.learn.updates_per_step` times for each new step, once past `policy.learn.warmup_steps`."""
    return _UpdateLoop(cfg, stages)
