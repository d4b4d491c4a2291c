"""Truncated quantile critics (Kuznetsov 2020): SAC whose critics learn the return's quantiles, less the highest."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from engine import Columns, TreadleError
from policies import (
    ActorAndCritics,
    BuiltPolicy,
    LearnedCoefficient,
    Loss,
    SACPolicy,
    SquashedGaussian,
    TQCSettings,
    critic_values,
    scale_actions,
    soft_actor_loss,
    soft_phases,
    weighted_mean,
)

TQC = BuiltPolicy[TQCSettings]
TEMPERATURE = LearnedCoefficient("temperature")


def make_model(policy: TQC) -> tuple[nn.Module, type[SquashedGaussian]]:
    cfg, space = policy.cfg, policy.action_space
    outputs = SquashedGaussian.input_size(space)
    model = ActorAndCritics(
        policy.input_space, space, cfg.model, outputs, cfg.critic_count, critic_outputs=cfg.quantiles
    )
    return model, SquashedGaussian


def stacked(policy: TQC, quantiles: Sequence[Tensor]) -> Tensor:
    """[B, critics, quantiles]."""
    if wrong := [list(each.shape) for each in quantiles if each.shape[1:] != (policy.cfg.quantiles,)]:
        raise TreadleError(
            f"A critic should return [batch, {policy.cfg.quantiles}] (policy.quantiles), not {wrong[0]}."
        )
    return torch.stack(list(quantiles), dim=1)


@torch.no_grad()
def next_atoms(policy: TQC, batch: Columns) -> Tensor:
    """The target critics' quantiles in one pool, without the highest, since those are where overestimates gather."""
    action, log_prob = policy.distribution(batch.next_obs).sample_with_log_prob(batch.next_normal)
    pooled = stacked(policy, [critic(batch.next_obs, action) for critic in policy.target]).flatten(1)
    kept = pooled.sort(1).values[:, : len(policy.target) * (policy.cfg.quantiles - policy.cfg.dropped_quantiles)]
    return kept - TEMPERATURE.value(policy) * log_prob[:, None] if policy.cfg.backup_entropy else kept


def quantile_huber_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """For each row, the mean over every pair of its [B, critics, N] quantiles and [B, M] targets (Dabney 2018)."""
    _, critics, count = quantiles.shape
    levels = ((torch.arange(count, device=quantiles.device) + 0.5) / count).repeat(critics)
    error = targets[:, :, None] - quantiles.flatten(1)[:, None]
    slope = error.detach().clamp(-1, 1)  # of the Huber loss, which is slope * (error - slope / 2)
    return (torch.where(slope < 0, 1 - levels, levels) * slope * (error - slope / 2)).mean(1).mean(1)


def critic_loss(policy: TQC, batch: Columns) -> Loss:
    atoms, quantiles = next_atoms(policy, batch), stacked(policy, critic_values(policy, batch.obs, batch.action))
    targets = batch.reward[:, None] + batch.discount[:, None] * atoms
    errors = (targets.mean(1, keepdim=True) - quantiles.mean(2)).abs().mean(1)
    stats = {"q": quantiles.mean(), "next_value": atoms.mean()}
    return Loss(weighted_mean(quantile_huber_loss(quantiles, targets), batch), stats, errors)


def actor_loss(policy: TQC, batch: Columns) -> Loss:
    """The critics have learned from truncated targets, so the actor takes the mean of all that they say."""
    action, log_prob = policy.distribution(batch.obs).sample_with_log_prob(batch.normal)
    value = stacked(policy, [critic(batch.obs, action) for critic in policy.model.critics]).mean((1, 2))
    return soft_actor_loss(policy, batch, value, -log_prob)


TQCPolicy = SACPolicy.with_updates(
    "TQCPolicy",
    settings=TQCSettings,
    validate_spaces=scale_actions,
    make_model=make_model,
    optimizer_fn=lambda policy: soft_phases(policy, critic_loss, actor_loss),
    compile=True,
)
