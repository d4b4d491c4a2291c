"""Refusing a batch that is not laid out as the policy trains on it, and naming the stage that is missing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from engine.data.columns import Columns, leaves, row_count
from engine.errors import TreadleError
from policies.execution.compile_plan import UPDATE
from policies.networks.layers import batch_norms
from policies.networks.layout import END_FLAGS, Layout

if TYPE_CHECKING:
    from policies.core.built import BuiltPolicy

_MOST_STEPS = 128


def check_layout(policy: BuiltPolicy, batch: Columns) -> None:
    if policy.takes_sequences:
        _check_sequences(policy, batch)
    elif "reward" in batch and batch["reward"].ndim > 1:
        raise TreadleError(
            f"{type(policy).__name__} trains on rows, but the batch's reward is {list(batch['reward'].shape)}. Put "
            "nstep_reward_enhancer(cfg) after a sampler, or postprocessor(cfg, policy) after a collector."
        )
    if policy.batch_multiple > 1 and row_count(batch) % policy.batch_multiple:
        raise TreadleError(
            f"{type(policy).__name__} needs a multiple of {policy.batch_multiple} rows, and got {row_count(batch)}. "
            "Change policy.learn.batch_size."
        )


def with_layout(policy: BuiltPolicy, batch: Columns) -> Columns:
    """Rows in time order, ready for an update. Without a memory, that is not worth waiting for a device."""
    plan, unrolls = policy.compile_plan, any("state_in" in path for path, _ in leaves(batch))
    is_wanted = policy.runtime.learners == 1 if unrolls else plan.compiles and not plan.uses_graphs
    if not is_wanted or not batch.keys() >= END_FLAGS:
        return batch
    if unrolls and batch_norms(policy.model):
        reason = "its batch norm would count the padding of sequences that have a fixed shape"
    elif (layout := Layout.measure(batch, unrolls)).steps > _MOST_STEPS:
        reason = f"its memory is unrolled for over {_MOST_STEPS} steps, which is slow to compile"
    else:
        return layout.added_to(batch)
    if plan.compiles:
        plan.mismatches[UPDATE] = reason  # so that a resumed run does the same
        plan.stay_eager(reason)
        plan.say(f"runs eagerly: {reason}")
    return batch


def _check_sequences(policy: BuiltPolicy, batch: Columns) -> None:
    nstep, steps, shape = policy.cfg.nstep, policy.sequence_steps, list(batch["reward"].shape)
    if shape[1:] != [steps]:
        raise TreadleError(
            f"{type(policy).__name__} trains on sequences, [batch, {steps}], but the batch's reward is {shape}. "
            "Draw it with replay_sampler, from the same cfg."
        )
    if nstep > 1 and "span" not in batch:
        raise TreadleError(
            f"{type(policy).__name__} got one-step rewards, though policy.nstep is {nstep}. "
            "Put nstep_reward_enhancer(cfg) after the sampler."
        )
