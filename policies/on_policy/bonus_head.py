"""A second critic, for a reward model's bonus (Burda 2019).

Each function here wraps one of an actor-critic's hooks, which it leaves as it is unless `policy.bonus_head` is set.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.data.batch import as_array
from engine.data.columns import Columns
from engine.data.returns import gae
from policies.core.built import BuiltPolicy
from policies.core.hooks import Hook, Loss, across_episodes, reads_settings
from policies.losses.policy_gradient import squared_error
from policies.on_policy.actor_critic import ACTOR_CRITIC_KEYS, actor_critic_model, check_model, require_method
from policies.on_policy.prediction import predict_rows
from policies.on_policy.settings import PPOSettings
from policies.on_policy.values import critic_values


@reads_settings(*ACTOR_CRITIC_KEYS, "model.share_encoder")
def make_model(policy: BuiltPolicy[PPOSettings]) -> nn.Module:
    return actor_critic_model(policy, bonus=policy.cfg.bonus_head is not None)


def check_heads(policy: BuiltPolicy[PPOSettings]) -> None:
    check_model(policy)
    if policy.cfg.bonus_head:
        require_method(policy, f"bonus_value({'features' if policy.recurrent else 'obs'})")


def with_bonus_advantage(add_advantages: Hook) -> Hook:
    """The first critic sees the reward without the bonus, and the advantage is a weighted sum of the two."""

    @across_episodes
    def postprocess(
        policy: BuiltPolicy[PPOSettings], batch: Columns, other_agent_batches: Mapping[str, Columns]
    ) -> dict[str, Any]:
        if not (head := policy.cfg.bonus_head):
            return add_advantages(policy, batch, other_agent_batches)
        if "bonus" not in batch:
            policy.compile_plan.warn(
                "has a bonus_head, but no reward model gives it a bonus. Set policy.bonus_head=null"
            )
        bonus = batch.get("bonus", torch.zeros_like(batch.reward))
        columns = add_advantages(policy, Columns(batch, reward=batch.reward - bonus), other_agent_batches)
        bonus_advantage, target = _bonus_gae(policy, batch, bonus, head.discount_factor)
        advantage = head.env_weight * columns["advantage"] + head.bonus_weight * bonus_advantage
        return {**columns, "advantage": advantage, "bonus_value_target": target}

    return postprocess


def with_bonus_value_loss(actor_critic_loss: Hook) -> Hook:
    def loss_fn(policy: BuiltPolicy[PPOSettings], batch: Columns) -> Loss:
        predicted = predict_rows(policy, batch)
        loss = actor_critic_loss(policy, batch, predicted)
        if not policy.cfg.bonus_head:
            return loss
        error = squared_error(policy.model.bonus_value(predicted.features), batch.bonus_value_target).mean()
        stats = {**loss.stats, "value_loss": loss.stats["value_loss"] + error}
        return Loss(loss.value + policy.coefs.value_weight * error, stats)

    return loss_fn


def _bonus_gae(
    policy: BuiltPolicy[PPOSettings], batch: Columns, bonus: Tensor, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Novelty does not end with the episode: these sums run on into the next one."""
    continues = ~as_array(batch.cut)
    value, next_value = critic_values(policy, batch, continues, "bonus_value")
    return gae(bonus, np.full_like(value, gamma), continues, value, next_value, policy.cfg.gae_lambda)
