"""Recurrent replay: double DQN on sequences, from stored states, with burn-in (Kapturowski 2019).

A batch is [sequences, burn_in + length + nstep - 1]. The n-step sums come from the stages, through `reward`,
`discount` and `span`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from engine.data.columns import Columns, map_columns, merge_axes, select
from engine.errors import ConfigError
from policies.core.built import BuiltPolicy
from policies.core.hooks import Loss, reads_settings
from policies.core.q_values import q_of_actions
from policies.core.unused import LAYER_KEYS, MEMORY_KEYS
from policies.losses.temporal_difference import rescaled_td_error, sequence_priority, td_error, unscale
from policies.networks.encoders import encoder_and_sizes
from policies.networks.shared_trunk import Trunk
from policies.networks.unroll import burn_in, unroll_sequences
from policies.on_policy.actor_critic import sample_with_memory
from policies.q_learning.networks import RecurrentQNetwork
from policies.q_learning.settings import R2D2Settings
from policies.q_learning.simple_q import SimpleQPolicy, q_table


@reads_settings(*LAYER_KEYS, *MEMORY_KEYS, "dueling")
def recurrent_q_network(policy: BuiltPolicy[R2D2Settings]) -> nn.Module:
    settings = policy.cfg.model
    trunk = Trunk(*encoder_and_sizes(policy.input_space, settings, policy.action_space), settings)
    return RecurrentQNetwork(trunk, policy.action_space, settings, policy.cfg.dueling)


def check_memory(policy: BuiltPolicy[R2D2Settings]) -> None:
    if not (policy.recurrent and hasattr(policy.model, "encode") and hasattr(policy.model, "remember")):
        raise ConfigError(
            f"{type(policy).__name__} needs a recurrent model (policy.model.type), with initial_state(), encode(obs) "
            f"and remember(encoded, state). Give {type(policy.model).__name__} those, or use dqn."
        )


def trained_steps(policy: BuiltPolicy[R2D2Settings]) -> tuple[slice, slice]:
    """The index of the rows that carry loss: after the burn-in, and before those that only end an n-step return."""
    sequence = policy.cfg.sequence
    return slice(None), slice(sequence.burn_in, sequence.burn_in + sequence.length)


def weigh_steps(policy: BuiltPolicy[R2D2Settings], batch: Columns) -> dict[str, Tensor]:
    """Weights that make a mean over sequences of their sums into a mean over the whole batch's real steps."""
    real = batch.valid.float()
    return {"step_weight": real / real[trained_steps(policy)].sum(1).mean()}


def replayed_q(policy: BuiltPolicy[R2D2Settings], network: nn.Module, batch: Columns) -> tuple[Any, Tensor]:
    """The observations after the burn-in, up to the last `next_obs`, and the network's Q-values at each."""
    first = policy.cfg.sequence.burn_in
    state = burn_in(network, batch, first)
    obs = map_columns(lambda now, then: torch.cat([now[:, first, None], then[:, first:]], 1), batch.obs, batch.next_obs)
    return obs, unroll_sequences(network, obs, state)


def r2d2_loss(policy: BuiltPolicy[R2D2Settings], batch: Columns) -> Loss:
    steps, length = select(batch, trained_steps(policy)), policy.cfg.sequence.length
    obs, online = replayed_q(policy, policy.model, batch)
    with torch.no_grad():
        obs, target = merge_axes(obs), merge_axes(replayed_q(policy, policy.target, batch)[1])
        best = q_table(policy, obs, merge_axes(online)).mode()
        values = q_table(policy, obs, target).value(best).view(len(online), -1)
        next_value = values.gather(1, torch.arange(length, device=values.device) + steps.get("span", steps.valid))
    rows = merge_axes(steps)
    q = q_table(policy, rows.obs, merge_axes(online[:, :length])).value(rows.action)
    error_of = rescaled_td_error if policy.cfg.value_rescaling else td_error
    error = error_of(q, rows.reward, rows.discount, merge_axes(next_value)).view(-1, length)

    def mean(values: Tensor) -> Tensor:
        return (values.view(-1, length) * steps.step_weight).sum(1).mean()

    loss = mean(0.5 * error.square() * steps.get("weight", 1))
    return Loss(loss, {"q": mean(q), "next_value": mean(next_value)}, sequence_priority(error, steps.valid))


def unscaled_q(policy: BuiltPolicy[R2D2Settings], batch: Columns) -> Tensor | None:
    q = q_of_actions(policy, batch)
    return unscale(q) if q is not None and policy.cfg.value_rescaling else q


R2D2Policy = SimpleQPolicy.with_updates(
    "R2D2Policy",
    settings=R2D2Settings,
    make_model=recurrent_q_network,
    before_loss_init=check_memory,
    action_sampler_fn=sample_with_memory,
    prepare_batch_fn=weigh_steps,
    loss_fn=r2d2_loss,
    q_value_fn=unscaled_q,
    compile=True,
)
