"""Model-agnostic meta-learning (Finn 2017) with ProMP's surrogates (Rothfuss 2019), and MB-MPO (Clavera 2018)."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from engine.data.columns import Columns
from engine.data.returns import discounted_returns, trace_continues
from engine.errors import ConfigError
from policies.core.adaptation import after_adapting, rounds_by_task
from policies.core.builder import build_policy
from policies.core.built import BuiltPolicy
from policies.core.hooks import Loss, across_episodes
from policies.losses.policy_gradient import clipped_surrogate, standardize
from policies.meta.linear_baseline import baseline_features, fitted
from policies.meta.settings import MAMLSettings, MBMPOSettings
from policies.on_policy.actor_critic import adapt_kl, behaviour_of, record_behaviour, with_kl_penalty

_LEAST_KL_WEIGHT = 1e-6


@across_episodes
def add_advantages(
    policy: BuiltPolicy[MAMLSettings], batch: Columns, other_agent_batches: Mapping[str, Columns]
) -> dict[str, Any]:
    """Each round of each task has a baseline of its own, so its advantages do not depend on the others."""
    returns = torch.from_numpy(discounted_returns(batch.reward, batch.discount, trace_continues(batch)))
    features, advantage = baseline_features(policy.observation_space, batch), torch.empty_like(returns)
    for rows in map(Tensor.cpu, chain(*rounds_by_task(batch))):
        excess = returns[rows] - fitted(features[rows], returns[rows])
        advantage[rows] = standardize(excess) if policy.cfg.learn.standardize_advantages else excess
    return {"advantage": advantage, "log_prob": behaviour_of(policy, batch).log_prob(batch.action)}


def inner_loss(policy: BuiltPolicy[MAMLSettings], batch: Columns) -> Loss:
    current = policy.distribution(batch.obs)
    return Loss(_surrogate(current, batch, None), {"kl": behaviour_of(policy, batch).kl(current).mean()})


def outer_loss(policy: BuiltPolicy[MAMLSettings], batch: Columns) -> Loss:
    current = policy.distribution(batch.obs)
    policy_loss = _surrogate(current, batch, None if policy.cfg.learn.clip_range is None else policy.coefs.clip_range)
    entropy = current.entropy().mean()
    return Loss(policy_loss - policy.coefs.entropy_weight * entropy, {"policy_loss": policy_loss, "entropy": entropy})


def _surrogate(current: Any, batch: Columns, clip_range: Tensor | None) -> Tensor:
    ratio = (current.log_prob(batch.action) - batch.log_prob).exp()
    return clipped_surrogate(ratio, batch.advantage, clip_range).mean()


def maml_loss(policy: BuiltPolicy[MAMLSettings], batch: Columns) -> Loss:
    """The clip holds the adapted policies near those that acted, and the penalty does that for the unadapted one."""
    loss = after_adapting(outer_loss)(policy, batch)
    stats = dict(loss.stats)
    inner_kl = stats.pop("inner_kl", torch.zeros(()))
    return with_kl_penalty(policy, Loss(loss.value, stats), inner_kl)


def adapt_inner_kl(policy: BuiltPolicy[MAMLSettings], stats: Mapping[str, float]) -> None:
    adapt_kl(policy, stats)
    if policy.cfg.learn.kl_target is not None:  # a long calm would halve it to 0, from which it could not come back
        policy.coefs.kl_weight.clamp_(min=_LEAST_KL_WEIGHT)


def take_tasks_whole(policy: BuiltPolicy[MAMLSettings]) -> None:
    if policy.runtime.learners > 1:
        raise ConfigError(f"{type(policy).__name__} cannot share a task's rows among learners. Set run.learners=1.")
    policy.compile_plan.stay_eager("its tasks differ in size from batch to batch")


MAMLPolicy = build_policy(
    "MAMLPolicy",
    settings=MAMLSettings,
    after_init=take_tasks_whole,
    extra_action_out_fn=record_behaviour,
    postprocess_fn=add_advantages,
    inner_loss_fn=inner_loss,
    loss_fn=maml_loss,
    after_training_pass=adapt_inner_kl,
    compile=True,
)

MBMPOPolicy = MAMLPolicy.with_updates("MBMPOPolicy", settings=MBMPOSettings, recipe="model-tasks")
