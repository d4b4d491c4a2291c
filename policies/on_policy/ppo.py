"""Proximal policy optimisation (Schulman 2017)."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from engine.data.columns import Columns
from engine.data.returns import gae, trace_continues
from policies.core.builder import build_policy
from policies.core.built import BuiltPolicy
from policies.core.hooks import Loss, across_episodes
from policies.losses.policy_gradient import clipped_surrogate, clipped_value_loss, standardize
from policies.on_policy import bonus_head
from policies.on_policy.actor_critic import (
    adapt_kl,
    behaviour_log_prob,
    behaviour_of,
    combined_loss,
    record_behaviour_and_value,
    sample_with_value,
    with_kl_penalty,
)
from policies.on_policy.prediction import Prediction, predict_rows
from policies.on_policy.settings import PPOSettings
from policies.on_policy.values import critic_values


@across_episodes
def add_advantages(
    policy: BuiltPolicy[PPOSettings], batch: Columns, other_agent_batches: Mapping[str, Columns]
) -> dict[str, Any]:
    continues, value_clip = trace_continues(batch), policy.cfg.learn.value_clip
    value, next_value = critic_values(policy, batch, continues)
    advantage, target = gae(batch.reward, batch.discount, continues, value, next_value, policy.cfg.gae_lambda)
    if value_clip is not None and abs(target).mean() > 100 * value_clip:
        policy.compile_plan.warn("has a value_clip far below the size of its returns, so its critic will learn slowly")
    log_prob = behaviour_log_prob(policy, batch)
    return {"log_prob": log_prob, "value": value, "value_target": target, "advantage": advantage}


def standardize_advantages(policy: BuiltPolicy[PPOSettings], batch: Columns) -> dict[str, Tensor]:
    return {"advantage": standardize(batch.advantage)} if policy.cfg.learn.standardize_advantages else {}


def ppo_loss(policy: BuiltPolicy[PPOSettings], batch: Columns, predicted: Prediction | None = None) -> Loss:
    learn, coefs = policy.cfg.learn, policy.coefs
    predicted = predicted or predict_rows(policy, batch)
    current = predicted.distribution
    ratio = (current.log_prob(batch.action) - batch.log_prob).exp()
    clip_range = None if learn.clip_range is None else coefs.clip_range
    policy_loss = clipped_surrogate(ratio, batch.advantage, clip_range).mean()

    value_clip = None if learn.value_clip is None else coefs.value_clip
    value_loss = clipped_value_loss(predicted.value, batch.value_target, batch.value, value_clip).mean()

    loss = combined_loss(policy, policy_loss, value_loss, current.entropy().mean())
    return with_kl_penalty(policy, loss, behaviour_of(policy, batch).kl(current))


PPOPolicy = build_policy(
    "PPOPolicy",
    settings=PPOSettings,
    make_model=bonus_head.make_model,
    before_loss_init=bonus_head.check_heads,
    action_sampler_fn=sample_with_value,
    extra_action_out_fn=record_behaviour_and_value,
    postprocess_fn=bonus_head.with_bonus_advantage(add_advantages),
    prepare_batch_fn=standardize_advantages,
    loss_fn=bonus_head.with_bonus_value_loss(ppo_loss),
    after_training_pass=adapt_kl,
    compile=True,
)
