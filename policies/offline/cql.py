"""Conservative Q-learning (Kumar 2020): SAC, whose critics pay for valuing other actions above those in the data."""

import math
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from engine.data.columns import Columns, map_columns
from policies.continuous import critics, sac
from policies.continuous.settings import CQLSettings
from policies.core.built import BuiltPolicy
from policies.core.hooks import Loss, Phase
from policies.core.learned_coefficient import LearnedCoefficient
from policies.core.unused import refuse_unused
from policies.losses.weighting import weighted_mean
from policies.networks.distributions import Categorical

_LARGEST_LOG_SCALE = math.log(1e6)
CONSERVATIVE_WEIGHT = LearnedCoefficient("conservative_weight")


def critic_loss(policy: BuiltPolicy[CQLSettings], batch: Columns) -> Loss:
    taken = critics.critic_values(policy, batch.obs, batch.action)
    fit = critics.bellman_loss(batch, taken, sac.next_value(policy, batch))
    gaps = torch.stack(soft_maxima(policy, batch)) - torch.stack(taken)
    gap = weighted_mean(gaps, batch)
    batch["gap"], weight = gap.detach(), CONSERVATIVE_WEIGHT.value(policy)  # a later phase reads the first
    return Loss(fit.value + weight * gap, {**fit.stats, "gap": gap, "conservative_weight": weight}, fit.priorities)


def soft_maxima(policy: BuiltPolicy[CQLSettings], batch: Columns) -> list[Tensor]:
    """Each critic's logsumexp of Q(obs, ·): exact for Discrete actions, and else by importance sampling."""
    if critics.is_discrete(policy):
        tables = [critic(batch.obs) for critic in policy.model.critics]
        masked = [cast(Categorical, policy.distribution(batch.obs, table)) for table in tables]
        return [each.scores.logsumexp(1) for each in masked]
    actions, log_densities = proposals(policy, batch)
    obs = map_columns(partial(_repeated, times=actions.shape[1]), batch.obs)  # also for those drawn at next_obs
    values = [critic(obs, actions.flatten(0, 1)).reshape(log_densities.shape) for critic in policy.model.critics]
    return [(each - log_densities).logsumexp(1) for each in values]


@torch.no_grad()
def proposals(policy: BuiltPolicy[CQLSettings], batch: Columns) -> tuple[Tensor, Tensor]:
    """[B, 3 * samples, size] actions from the uniform, π(obs) and π(next_obs), and their log densities there."""
    rows, samples, size = batch.uniform_proposals.shape
    actions = [batch.uniform_proposals]
    log_densities = [torch.full((rows, samples), size * math.log(0.5), device=policy.device)]
    for obs, normal in ((batch.obs, batch.normal_proposals), (batch.next_obs, batch.next_normal_proposals)):
        distribution = policy.distribution(obs, _repeated(policy.model(obs), samples))
        action, log_prob = distribution.sample_with_log_prob(normal.flatten(0, 1))
        actions.append(action.reshape(rows, samples, size))
        log_densities.append(log_prob.reshape(rows, samples))
    return torch.cat(actions, dim=1), torch.cat(log_densities, dim=1)


def actor_loss(policy: BuiltPolicy[CQLSettings], batch: Columns) -> Loss:
    """During the warm-up, the likelihood of the data's action takes the place of the critics' value."""
    worth, entropy = sac.value_and_entropy(policy, policy.model.critics, batch.obs, batch.get("normal"))
    if policy.cfg.cloning_steps:
        action = batch.action if critics.is_discrete(policy) else policy.action_scale.to_unit(batch.action)
        worth = torch.where(batch.cloning, policy.distribution(batch.obs).log_prob(action), worth)
    return sac.soft_actor_loss(policy, batch, worth, entropy)


def lagrange_loss(policy: BuiltPolicy[CQLSettings], batch: Columns) -> Tensor:
    """The penalty's weight rises while the gap is above its target, and falls while it is below."""
    log_scale, excess = CONSERVATIVE_WEIGHT.log_scale(policy), batch.gap - policy.coefs.gap_target
    return -log_scale * torch.where(log_scale < _LARGEST_LOG_SCALE, excess, excess.clamp(max=0))


def add_coefficients(policy: BuiltPolicy[CQLSettings]) -> None:
    sac.TEMPERATURE.add_to(policy)
    CONSERVATIVE_WEIGHT.add_to(policy)


def phases(policy: BuiltPolicy[CQLSettings]) -> list[Phase]:
    if critics.is_discrete(policy):
        refuse_unused(policy, ["learn.action_samples"], "sums over all Discrete actions")
    usual = sac.soft_phases(policy, critic_loss, actor_loss)
    if not policy.cfg.lagrangian:
        refuse_unused(policy, ["learn.gap_target"], "does not tune its penalty (policy.lagrangian)")
        return usual
    return [*usual, CONSERVATIVE_WEIGHT.phase(policy, lagrange_loss)]


def draws(policy: BuiltPolicy[CQLSettings], rows: int) -> dict[str, Any]:
    drawn = {**sac.draws(policy, rows), "cloning": np.full(rows, policy.updates < policy.cfg.cloning_steps)}
    if not critics.is_discrete(policy):
        shape = rows, policy.cfg.learn.action_samples, policy.action_scale.size
        for name in ("normal_proposals", "next_normal_proposals"):
            drawn[name] = policy.rng.standard_normal(shape, np.float32)
        drawn["uniform_proposals"] = 2 * policy.rng.random(shape, np.float32) - 1
    return drawn


def _repeated(column: Tensor, times: int) -> Tensor:
    return column.unsqueeze(1).expand(-1, times, *column.shape[1:]).flatten(0, 1)


CQLPolicy = sac.SACPolicy.with_updates(
    "CQLPolicy",
    trains_on="dataset",
    settings=CQLSettings,
    before_loss_init=add_coefficients,
    optimizer_fn=phases,
    exploration_fn=None,
    initial_state_fn=None,
    noise_fn=draws,
    compile=True,
)
