"""Stages that prepare batches and train on them."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, cast

import numpy as np

from engine.config.schema import setting
from engine.data.batch import Batch, make_batch, to_arrays
from engine.data.columns import Columns
from engine.data.layouts import last_of_stream, stream_rows
from engine.data.transfers import device_of, join_rows, opened, to_host
from engine.errors import ConfigError
from engine.notices import log
from engine.runner import rules
from engine.runner.context import Context, peek, set_lazy
from engine.runner.declaration import Middleware
from engine.runner.marks import FRESH_DATA, Mark, Marks
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from engine.runner.wiring import Wiring, note_of
from middleware import flow
from middleware.enhancers import EnhancerSettings
from middleware.learn.minibatches import filled_count, shuffled_rows, shuffled_sequences, shuffled_streams
from middleware.learn.normalizing import needs_normalizer_updater
from policies.core.built import BuiltPolicy, is_built_in
from policies.core.contract import Policy
from policies.core.model_choice import layers_with_modes


def unfit_to_postprocess(policy: Policy) -> Marks:
    unfit = {} if policy.trains_on == "replay" else {Mark.FOLDED: "It sums the rewards itself, so take {by} out."}
    if policy.trains_on == "episodes":
        unfit[Mark.FRAGMENTS] = (
            f"{type(policy).__name__} needs whole episodes. Use EpisodeCollector in place of {{by}}."
        )
    return unfit


def postprocessed(ctx: Context, policy: Policy) -> Any:
    """This iteration's fresh data as rows with the policy's columns; None if there is none."""
    fresh = _fresh_rows(ctx)
    return None if fresh is None else policy.postprocess_trajectory(make_batch(fresh[0]), *fresh[1:])


def _fresh_rows(ctx: Context) -> list[Any] | None:
    """The arguments of `postprocess_trajectory`, with columns for the batch."""
    name, batch = flow.collected(ctx)
    if batch is None:
        return None
    columns = opened(batch)
    rows, stream = stream_rows(columns, flow.TIME_AXIS[name])
    if not len(stream):
        return None
    rows["cut"] = last_of_stream(stream)
    if ctx.other_agents is None:
        return [rows]
    return [rows, ctx.other_agents(np.nonzero(columns["valid"].T)[1], stream)]


@stage(
    roles=[Role.LEARNER],
    reads=[FRESH_DATA],
    writes=["train_data"],
    forbids=unfit_to_postprocess,
    adds=Mark.POSTPROCESSED,
)
def postprocessor(cfg: Mapping[str, Any], policy: Policy) -> Middleware:
    """Make fresh data into the rows of `ctx.train_data`, with the columns that the policy adds (GAE, returns).

    Rows run through one environment or episode after another, and the column `cut` marks the last of each.
    """

    def postprocess(ctx: Context) -> None:
        if (rows := postprocessed(ctx, policy)) is not None:
            ctx.train_data = rows

    def postprocess_columns(ctx: Context) -> None:
        """The rows wait on the policy's device for the trainer.

        A stage that reads them first gets them where they came from.
        """
        if (fresh := _fresh_rows(ctx)) is not None:
            rows = cast(BuiltPolicy, policy).postprocessed_on_device(*fresh)
            set_lazy(ctx, "train_data", rows, make_batch if device_of(fresh[0]) else batch_on_host)

    built_in = isinstance(policy, BuiltPolicy) and is_built_in(policy, "postprocess_trajectory")
    return postprocess_columns if built_in else postprocess


def batch_on_host(columns: Columns) -> Batch:
    return make_batch(to_host(columns))


class _Trainer:
    def __init__(self, cfg: Mapping[str, Any], policy: Policy) -> None:
        self._policy, self._rng = policy, task.rng("minibatches")
        self._epochs = setting(cfg, "policy.learn.epochs", None)
        self._batch_size = setting(cfg, "policy.learn.batch_size", None)
        self._sequence_length = setting(cfg, "policy.learn.sequence_length", None)
        self._target_kl = setting(cfg, "policy.learn.target_kl", None) if policy.stops_at_target_kl else None
        steps = setting(cfg, "policy.collect.steps_per_env", None) if policy.trains_on == "fragments" else None
        self._fragment_rows = steps * setting(cfg, "env.num_envs", 1) if steps else 1
        self._takes_columns = is_built_in(policy, "learn_on_batch")

    def on_start(self, ctx: Context) -> None:
        self._policy.prepare()
        if self._epochs is not None and (layers := layers_with_modes(self._policy)):
            log.warning(
                f"{type(self._policy).__name__}'s network has {' and '.join(layers)}, which act in one way while "
                "collecting and in another while training. So its update starts from another policy than the one "
                "that acted. Use LayerNorm, and no dropout."
            )

    def __call__(self, ctx: Context) -> None:
        if (batch := peek(ctx, "train_data") if self._takes_columns else ctx.train_data) is None:
            return
        self._policy.advance(ctx.env_step)
        if self._epochs is None:
            output = self._learn(ctx, batch)
            stats = {name: value for name, value in output.items() if name != "priority"}
            if "priority" in output and "row_id" in batch:
                output["row_id"] = batch["row_id"]  # a stage may have reordered the sampler's rows
        else:
            updates = self._last_epoch(ctx, batch, self._epochs)
            names = [name for name in updates[-1] if name != "priority"]
            output = stats = {name: fmean(each[name] for each in updates if name in each) for name in names}
        self._policy.end_training_pass(stats)
        ctx.train_output = output
        for name, value in stats.items():
            ctx.log(f"train/{name}", value)

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]

    def _last_epoch(self, ctx: Context, batch: Any, epochs: int) -> list[dict[str, Any]]:
        """Train for all of them, and give the outputs of the last one's updates."""
        policy = cast(BuiltPolicy, self._policy)
        on_device = self._takes_columns and policy.device.type != "cpu"
        rows = policy.on_device(batch) if on_device else to_arrays(batch)
        for _ in range(epochs):
            if on_device:
                updates = policy.learn_in_turn(self._minibatches(rows))
                ctx.train_iter += len(updates)
            else:
                updates = [self._learn(ctx, minibatch) for minibatch in self._minibatches(rows)]
            if self._target_kl is not None and self._mean_kl(updates) > self._target_kl:
                break
        return updates

    def _mean_kl(self, updates: list[dict[str, Any]]) -> float:
        if "kl" not in updates[-1]:
            raise ConfigError("policy.learn.target_kl needs a loss with the stat `kl`. Report that, or unset it.")
        return fmean(each["kl"] for each in updates)

    def _learn(self, ctx: Context, batch: Any) -> dict[str, Any]:
        wrap = isinstance(batch, Columns) and not self._takes_columns
        output = self._policy.learn_on_batch(make_batch(batch) if wrap else batch)
        ctx.train_iter += 1
        return output

    def _minibatches(self, batch: Columns) -> list[Any]:
        count, in_order = len(batch["reward"]), self._policy.needs_order
        size = self._batch_size or count
        if in_order and self._sequence_length is not None:
            return shuffled_sequences(batch, size, self._sequence_length, self._rng)
        total = count if in_order else filled_count(count, self._batch_size or self._fragment_rows, self._fragment_rows)
        if size >= count == total:
            return [batch]
        size = self._batch_size or total
        parts = shuffled_streams(batch, size, self._rng) if in_order else shuffled_rows(batch, size, self._rng, total)
        if total % size == 1 and any("BatchNorm" in name for name in layers_with_modes(self._policy)):
            parts[-2:] = [join_rows(parts[-2:])]  # one row has no variance
        return parts


def _wire_trainer(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    """The batch must have the layout that this policy and its settings ask for."""
    policy = arguments["policy"]
    name, replays = type(policy).__name__, policy.trains_on == "replay"
    source = "replay_sampler(cfg, buffer_)" if replays else "postprocessor(cfg, policy)"
    batch = wiring.read("train_data")
    if Mark.REPLAYED in batch.marks and not replays:
        wiring.refuse(
            f"gets ctx.train_data from replay, but {name} trains on fresh {policy.trains_on}",
            f"Use {source} in place of {batch.marks[Mark.REPLAYED]}.",
        )
    if batch.certain and policy.takes_sequences != (Mark.SEQUENCES in batch.marks):
        got, wanted = ("single rows", "sequences") if policy.takes_sequences else ("sequences", "single rows")
        wiring.refuse(
            f"gets {got} in ctx.train_data from {batch.writer}, but {name} trains on {wanted}",
            f"Use {source}, with the cfg that the policy has.",
        )
    if Mark.WINDOWS in batch.marks and batch.certain:
        wiring.refuse(
            f"gets windows of policy.nstep rows in ctx.train_data from {batch.marks[Mark.WINDOWS]}, but {name} "
            f"trains on {'their sums' if policy.takes_sequences else 'single rows'}",
            "Put nstep_reward_enhancer(cfg) before it, or set policy.nstep=1.",
        )
    nstep = setting(arguments["cfg"], "policy.nstep", 1)
    if nstep > 1 and Mark.POSTPROCESSED in batch.marks and Mark.FOLDED not in batch.marks and batch.certain:
        wiring.refuse(
            f"gets one-step rows in ctx.train_data, though policy.nstep is {nstep}",
            f"Put nstep_reward_enhancer(cfg) before {batch.marks[Mark.POSTPROCESSED]}, or set policy.nstep=1.",
        )
    if Mark.REPLAYED in batch.marks and policy.postprocesses:
        wiring.refuse(
            f"gets ctx.train_data from replay, which never calls {name}'s postprocess_fn",
            "Do that work in the loss, or record the columns with extra_action_out_fn.",
        )
    needs_normalizer_updater(wiring, policy)
    wiring.at_end(lambda: _warn_of_idle_settings(wiring, arguments["cfg"]))


def _warn_of_idle_settings(wiring: Wiring, cfg: Mapping[str, Any]) -> None:
    ratio, batch = setting(cfg, "policy.learn.updates_per_step", 1), wiring.fields.get("train_data")
    if ratio != 1 and batch is not None and Mark.REPLAYED in batch.marks and rules.LOOPED not in batch.marks:
        log.warning("The config sets policy.learn.updates_per_step, but the trainer is in no update_loop.")
    readers = {each.key: each.read_by for each in EnhancerSettings.__subclasses__()}
    for name, (needed, mark) in {**readers, "policy.epsilon_ladder": ("epsilon_ladder", None)}.items():
        if setting(cfg, name, None) and (Mark[mark] if mark else note_of(needed)) not in wiring.notes:
            log.warning(f"The config sets `{name}`, but the pipeline has no {needed}.")
    if (setting(cfg, "reward_model.type", None) or "none") != "none" and Mark.REWARDED not in wiring.notes:
        log.warning("The config sets reward_model.type, but the pipeline has no reward_estimator.")


@stage(roles=[Role.LEARNER], reads=["train_data"], writes=["train_output"], adds=Mark.TRAINED_ON, wire=_wire_trainer)
def trainer(cfg: Mapping[str, Any], policy: Policy) -> Middleware:
    """Train on `ctx.train_data`: one update, or `policy.learn.epochs` passes in shuffled minibatches.

    For a policy that `needs_order` it shuffles whole streams, or sequences of `policy.learn.sequence_length` rows if
    there is that setting, and `cut` marks where each ends.
    """
    return _Trainer(cfg, policy)
