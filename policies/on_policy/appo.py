"""Asynchronous PPO (Luo 2020, as IMPACT): IMPALA with a clipped surrogate, held near a target policy."""

import torch

from engine.data.columns import Columns
from policies.core.built import BuiltPolicy
from policies.core.defaults import add_target
from policies.core.hooks import Loss
from policies.losses.policy_gradient import clipped_surrogate, target_ratio
from policies.on_policy.actor_critic import actor_critic_loss, adapt_kl, with_kl_penalty
from policies.on_policy.impala import IMPALAPolicy, corrected_returns
from policies.on_policy.prediction import predict_rows
from policies.on_policy.settings import APPOSettings


def appo_loss(policy: BuiltPolicy[APPOSettings], batch: Columns) -> Loss:
    current = predict_rows(policy, batch)
    with torch.no_grad():
        target = predict_rows(policy, batch, policy.target).distribution
    log_prob, target_log_prob = current.distribution.log_prob(batch.action), target.log_prob(batch.action)
    advantage, value_target = corrected_returns(policy, batch, current, target_log_prob)

    ratio = target_ratio(log_prob, batch.log_prob, target_log_prob, policy.coefs.ratio_cap)
    clip_range = None if policy.cfg.learn.clip_range is None else policy.coefs.clip_range
    loss = actor_critic_loss(policy, current, clipped_surrogate(ratio, advantage, clip_range), value_target)
    return with_kl_penalty(policy, loss, target.kl(current.distribution))


APPOPolicy = IMPALAPolicy.with_updates(
    "APPOPolicy",
    settings=APPOSettings,
    after_init=add_target,
    loss_fn=appo_loss,
    after_training_pass=adapt_kl,
    compile=True,
)
