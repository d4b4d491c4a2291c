"""Proximal policy optimisation (Schulman 2017), for Discrete and Box actions."""

from typing import Any

import torch
from torch import Tensor, nn

from engine.data.columns import Columns
from engine.data.returns import gae, trace_continues
from engine.errors import ConfigError
from policies.actor_critic import adapt_kl, behaviour_of, record_behaviour, with_kl_penalty
from policies.builder import build_policy
from policies.hooks import Loss, across_episodes
from policies.losses.policy_gradient import clipped_surrogate, squared_error, standardize, value_error
from policies.networks.models import ActorCritic
from policies.settings import PPOSettings


def actor_critic(policy: Any) -> nn.Module:
    cfg = policy.cfg
    return ActorCritic(policy.observation_space, policy.action_space, cfg.model, bonus=cfg.bonus_head is not None)


def require_critics(policy: Any) -> None:
    for method in ["value", *(["bonus_value"] if policy.cfg.bonus_head else [])]:
        if not hasattr(policy.model, method):
            raise ConfigError(f"PPO's model needs a method {method}(obs) that returns one number per row. Add it.")


@across_episodes
def add_advantages(policy: Any, batch: Columns, other_agent_batches: Any) -> dict[str, Any]:
    cfg, model = policy.cfg, policy.model
    bonus = batch.bonus if cfg.bonus_head and "bonus" in batch else torch.zeros_like(batch.reward)
    reward = batch.reward - bonus
    value = model.value(batch.obs)
    advantage, target = gae(
        reward, batch.discount, trace_continues(batch), value, model.value(batch.next_obs), cfg.gae_lambda
    )
    if cfg.learn.value_clip is not None and abs(target).mean() > 100 * cfg.learn.value_clip:
        policy.tuning.warn("has a value_clip far below the size of its returns, so its critic will learn slowly")
    log_prob = behaviour_of(policy, batch).log_prob(batch.action)
    columns = {"log_prob": log_prob, "value": value, "value_target": target, "advantage": advantage}
    if head := cfg.bonus_head:
        bonus_advantage, columns["bonus_value_target"] = _bonus_gae(policy, batch, bonus)
        columns["advantage"] = head.env_weight * advantage + head.bonus_weight * bonus_advantage
    return columns


def _bonus_gae(policy: Any, batch: Columns, bonus: Tensor) -> tuple[Any, Any]:
    """Novelty does not end with the episode (Burda 2019): these sums run on into the next one."""
    value = policy.model.bonus_value(batch.obs)
    next_value = torch.where(batch.cut, policy.model.bonus_value(batch.next_obs), value.roll(-1))
    discount = torch.full_like(value, policy.cfg.bonus_head.discount_factor)
    return gae(bonus, discount, ~batch.cut, value, next_value, policy.cfg.gae_lambda)


def standardize_advantages(policy: Any, batch: Columns) -> dict[str, Tensor]:
    return {"advantage": standardize(batch.advantage)} if policy.cfg.learn.standardize_advantages else {}


def ppo_loss(policy: Any, batch: Columns) -> Loss:
    learn, coefs = policy.cfg.learn, policy.coefs
    current = policy.distribution(batch.obs)
    ratio = (current.log_prob(batch.action) - batch.log_prob).exp()
    clip_range = None if learn.clip_range is None else coefs.clip_range
    policy_loss = clipped_surrogate(ratio, batch.advantage, clip_range).mean()

    value_clip = None if learn.value_clip is None else coefs.value_clip
    value_loss = value_error(policy.model.value(batch.obs), batch.value_target, batch.value, value_clip).mean()
    if policy.cfg.bonus_head:
        bonus_value = policy.model.bonus_value(batch.obs)
        value_loss = value_loss + squared_error(bonus_value, batch.bonus_value_target).mean()

    entropy = current.entropy().mean()
    loss = policy_loss + coefs.value_weight * value_loss - coefs.entropy_weight * entropy
    stats = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
    return with_kl_penalty(policy, Loss(loss, stats), behaviour_of(policy, batch).kl(current))


PPOPolicy = build_policy(
    "PPOPolicy",
    settings=PPOSettings,
    make_model=actor_critic,
    before_loss_init=require_critics,
    extra_action_out_fn=record_behaviour,
    postprocess_fn=add_advantages,
    prepare_batch_fn=standardize_advantages,
    loss_fn=ppo_loss,
    after_training_pass=adapt_kl,
    compile=True,
)
