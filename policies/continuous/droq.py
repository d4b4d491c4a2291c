"""DroQ (Hiraoka 2022): SAC with many updates a step, which dropout and LayerNorm in its critics make safe.

With more critics in place of those, and a target that takes the lowest of a few, it is REDQ (Chen 2021).
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from engine import Columns, ConfigError
from policies import (
    MLP,
    ActorAndCritics,
    BuiltPolicy,
    DroQSettings,
    LearnedCoefficient,
    Loss,
    SACPolicy,
    SquashedGaussian,
    bellman_loss,
    critic_values,
    refuse_unused,
    scale_actions,
    soft_actor_loss,
    soft_phases,
)

DroQ = BuiltPolicy[DroQSettings]
TEMPERATURE = LearnedCoefficient("temperature")


def make_model(policy: DroQ) -> tuple[nn.Module, type[SquashedGaussian]]:
    cfg, space = policy.cfg, policy.action_space
    refuse_unused(policy, ["model.init"], "starts its layers as torch does")
    plain = partial(MLP, activation=cfg.model.activation)
    dropping = partial(plain, norm=cfg.model.norm, dropout=cfg.model.dropout)
    outputs = SquashedGaussian.input_size(space)
    model = ActorAndCritics(
        policy.input_space, space, cfg.model, outputs, cfg.critic_count, actor_body=plain, critic_body=dropping
    )
    return model, SquashedGaussian


def add_target(policy: DroQ) -> None:
    """The target critics drop units too. That is what makes two of them act as an ensemble."""
    if (policy.cfg.target_critics or 0) > (count := len(policy.model.critics)):
        raise ConfigError(f"policy.target_critics is more than the {count} critics. Lower it, or raise policy.critics.")
    for layer in policy.add_target(policy.model.critics).modules():
        if isinstance(layer, nn.Dropout):
            layer.train()


def draws(policy: DroQ, rows: int) -> dict[str, np.ndarray]:
    """One subset of the critics serves all the rows of an update."""
    drawn = SACPolicy.hooks.noise_fn(policy, rows)
    if policy.cfg.target_critics is not None:
        chosen = policy.rng.permutation(len(policy.target)) < policy.cfg.target_critics
        drawn["chosen_critics"] = np.tile(chosen, (rows, 1))
    return drawn


@torch.no_grad()
def next_value(policy: DroQ, batch: Columns) -> Tensor:
    action, log_prob = policy.distribution(batch.next_obs).sample_with_log_prob(batch.next_normal)
    values = torch.stack([critic(batch.next_obs, action) for critic in policy.target], dim=1)
    if policy.cfg.target_critics is not None:
        values = torch.where(batch.chosen_critics, values, torch.inf)
    return values.amin(1) - TEMPERATURE.value(policy) * log_prob if policy.cfg.backup_entropy else values.amin(1)


def critic_loss(policy: DroQ, batch: Columns) -> Loss:
    return bellman_loss(batch, critic_values(policy, batch.obs, batch.action), next_value(policy, batch))


def actor_loss(policy: DroQ, batch: Columns) -> Loss:
    """It takes the critics' mean, where SAC takes the lowest."""
    action, log_prob = policy.distribution(batch.obs).sample_with_log_prob(batch.normal)
    value = torch.stack([critic(batch.obs, action) for critic in policy.model.critics]).mean(0)
    return soft_actor_loss(policy, batch, value, -log_prob)


DroQPolicy = SACPolicy.with_updates(
    "DroQPolicy",
    settings=DroQSettings,
    validate_spaces=scale_actions,
    make_model=make_model,
    optimizer_fn=lambda policy: soft_phases(policy, critic_loss, actor_loss, policy.cfg.learn.actor_period),
    after_init=add_target,
    noise_fn=draws,
    compile=True,
)
