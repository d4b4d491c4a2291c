"""Proximal policy optimisation (Schulman 2017)."""

from typing import Any

import torch
from torch import Tensor

from engine.data.columns import Columns
from engine.data.returns import gae, trace_continues
from policies.core.builder import build_policy
from policies.core.hooks import Loss, across_episodes
from policies.losses.policy_gradient import clipped_surrogate, squared_error, standardize, value_error
from policies.on_policy.actor_critic import (
    actor_critic_model,
    adapt_kl,
    behaviour_of,
    check_model,
    combined_loss,
    record_behaviour,
    sample_with_memory,
    with_kl_penalty,
)
from policies.on_policy.prediction import Prediction, head_inputs, predict_rows, values_along
from policies.on_policy.settings import PPOSettings


@across_episodes
def add_advantages(policy: Any, batch: Columns, other_agent_batches: Any) -> dict[str, Any]:
    cfg, model = policy.cfg, policy.model
    bonus = batch.bonus if cfg.bonus_head and "bonus" in batch else torch.zeros_like(batch.reward)
    reward = batch.reward - bonus
    now, then = head_inputs(policy, batch, model)
    continues = trace_continues(batch)
    value, next_value = values_along(model.value, now, then, continues)
    if cfg.bonus_head and "bonus" not in batch:
        policy.compile_plan.warn("has a bonus_head, but no reward model gives it a bonus. Set policy.bonus_head=null")
    advantage, target = gae(reward, batch.discount, continues, value, next_value, cfg.gae_lambda)
    if cfg.learn.value_clip is not None and abs(target).mean() > 100 * cfg.learn.value_clip:
        policy.compile_plan.warn("has a value_clip far below the size of its returns, so its critic will learn slowly")
    log_prob = behaviour_of(policy, batch).log_prob(batch.action)
    columns = {"log_prob": log_prob, "value": value, "value_target": target, "advantage": advantage}
    if head := cfg.bonus_head:
        bonus_advantage, columns["bonus_value_target"] = _bonus_gae(policy, batch, bonus, now, then)
        columns["advantage"] = head.env_weight * advantage + head.bonus_weight * bonus_advantage
    return columns


def _bonus_gae(policy: Any, batch: Columns, bonus: Tensor, now: Any, then: Any) -> tuple[Any, Any]:
    """Novelty does not end with the episode (Burda 2019): these sums run on into the next one."""
    value = policy.model.bonus_value(now)
    next_value = torch.where(batch.cut, policy.model.bonus_value(then), value.roll(-1))
    discount = torch.full_like(value, policy.cfg.bonus_head.discount_factor)
    return gae(bonus, discount, ~batch.cut, value, next_value, policy.cfg.gae_lambda)


def standardize_advantages(policy: Any, batch: Columns) -> dict[str, Tensor]:
    return {"advantage": standardize(batch.advantage)} if policy.cfg.learn.standardize_advantages else {}


def ppo_loss(policy: Any, batch: Columns, predicted: Prediction | None = None) -> Loss:
    learn, coefs = policy.cfg.learn, policy.coefs
    predicted = predicted or predict_rows(policy, batch)
    current = predicted.distribution
    ratio = (current.log_prob(batch.action) - batch.log_prob).exp()
    clip_range = None if learn.clip_range is None else coefs.clip_range
    policy_loss = clipped_surrogate(ratio, batch.advantage, clip_range).mean()

    value_clip = None if learn.value_clip is None else coefs.value_clip
    value_loss = value_error(predicted.value, batch.value_target, batch.value, value_clip).mean()
    if policy.cfg.bonus_head:
        bonus_value = policy.model.bonus_value(predicted.features)
        value_loss = value_loss + squared_error(bonus_value, batch.bonus_value_target).mean()

    loss = combined_loss(policy, policy_loss, value_loss, current.entropy().mean())
    return with_kl_penalty(policy, loss, behaviour_of(policy, batch).kl(current))


PPOPolicy = build_policy(
    "PPOPolicy",
    settings=PPOSettings,
    make_model=actor_critic_model,
    before_loss_init=check_model,
    action_sampler_fn=sample_with_memory,
    extra_action_out_fn=record_behaviour,
    postprocess_fn=add_advantages,
    prepare_batch_fn=standardize_advantages,
    loss_fn=ppo_loss,
    after_training_pass=adapt_kl,
    compile=True,
)
