"""The advantage actor-critic (Mnih 2016), with every environment stepped by the same weights."""

from collections.abc import Mapping
from typing import Any

from engine.data.columns import Columns
from engine.data.returns import gae, trace_continues
from policies.core.builder import build_policy
from policies.core.built import BuiltPolicy
from policies.core.hooks import Loss, across_episodes
from policies.losses.policy_gradient import reinforce
from policies.on_policy.actor_critic import (
    actor_critic_loss,
    actor_critic_model,
    check_model,
    record_value,
    sample_with_value,
)
from policies.on_policy.prediction import Prediction, predict_rows
from policies.on_policy.settings import A2CSettings
from policies.on_policy.values import critic_values


@across_episodes
def add_advantages(
    policy: BuiltPolicy[A2CSettings], batch: Columns, other_agent_batches: Mapping[str, Columns]
) -> dict[str, Any]:
    continues = trace_continues(batch)
    values = critic_values(policy, batch, continues)
    advantage, value_target = gae(batch.reward, batch.discount, continues, *values, policy.cfg.gae_lambda)
    return {"advantage": advantage, "value_target": value_target}


def a2c_loss(policy: BuiltPolicy[A2CSettings], batch: Columns, predicted: Prediction | None = None) -> Loss:
    current = predicted or predict_rows(policy, batch)
    policy_losses = reinforce(current.distribution.log_prob(batch.action), batch.advantage)
    return actor_critic_loss(policy, current, policy_losses, batch.value_target)


A2CPolicy = build_policy(
    "A2CPolicy",
    settings=A2CSettings,
    make_model=actor_critic_model,
    before_loss_init=check_model,
    action_sampler_fn=sample_with_value,
    extra_action_out_fn=record_value,
    postprocess_fn=add_advantages,
    loss_fn=a2c_loss,
    compile=True,
)
