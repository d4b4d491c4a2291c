"""Implicit Q-learning (Kostrikov 2022), which never asks a critic about an action that is not in the data."""

from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from engine import Columns, ConfigError
from policies import (
    ActionDistribution,
    ActorAndCritics,
    BuiltPolicy,
    Categorical,
    Gaussian,
    IQLSettings,
    Loss,
    Phase,
    actor_phase,
    bellman_loss,
    build_policy,
    critic_phase,
    critic_values,
    make_value_network,
    sample_action,
    scale_actions,
    weighted_mean,
)

IQL = BuiltPolicy[IQLSettings]


def is_discrete(policy: IQL) -> bool:
    return isinstance(policy.action_space, spaces.Discrete)


@cache
def unit_box(size: int) -> spaces.Box:
    return spaces.Box(-1, 1, (size,))


class UnitGaussian(Gaussian):
    """Only its mean goes through a tanh, so a recorded action at a bound still has a moderate density."""

    def __init__(self, inputs: Tensor, space: Space) -> None:
        super().__init__(inputs, unit_box(spaces.flatdim(space)))
        self.mean, self.log_std = self.mean.tanh(), self.log_std.clamp(-5, 2)

    @staticmethod
    def noise(rng: np.random.Generator, rows: int, space: Space) -> np.ndarray:
        return Gaussian.noise(rng, rows, unit_box(spaces.flatdim(space)))


class Networks(ActorAndCritics):
    """It adds V(s). A Gaussian's deviations are learned, and do not depend on the observation."""

    def __init__(self, policy: IQL) -> None:
        settings, space, size = policy.cfg.model, policy.action_space, spaces.flatdim(policy.action_space)
        super().__init__(policy.input_space, space, settings, size, policy.cfg.critic_count)
        self.log_std = None if is_discrete(policy) else nn.Parameter(torch.zeros(size))
        self.value = make_value_network(policy.input_space, settings, space)

    def forward(self, obs: Any) -> Tensor:
        outputs = self.actor(obs)
        return outputs if self.log_std is None else torch.cat([outputs, self.log_std.expand_as(outputs)], dim=1)


def make_model(policy: IQL) -> tuple[nn.Module, type[ActionDistribution]]:
    return Networks(policy), Categorical if is_discrete(policy) else UnitGaussian


def add_recorded_value(policy: IQL, batch: Columns) -> dict[str, Tensor]:
    return {"recorded_value": reduce(torch.minimum, critic_values(policy, batch.obs, batch.action, policy.target))}


def value_loss(policy: IQL, batch: Columns) -> Loss:
    """V(s) is an upper expectile of Q over the recorded actions, and so comes near to the best of them."""
    advantage = batch.recorded_value - policy.model.value(batch.obs)
    weight = torch.where(advantage > 0, policy.coefs.expectile, 1 - policy.coefs.expectile)
    return Loss(weighted_mean(weight * advantage.square(), batch), {"advantage": advantage.mean()})


def actor_loss(policy: IQL, batch: Columns) -> Loss:
    """It clones each action the more, the better that is than V(s)."""
    with torch.no_grad():
        advantage = batch.recorded_value - policy.model.value(batch.obs)
        weight = torch.minimum((policy.coefs.beta * advantage).exp(), policy.coefs.weight_cap)
    action = batch.action if is_discrete(policy) else policy.action_scale.to_unit(batch.action)
    log_prob = policy.distribution(batch.obs).log_prob(action)
    return Loss(-weighted_mean(weight * log_prob, batch), {"imitation_weight": weight.mean()})


def critic_loss(policy: IQL, batch: Columns) -> Loss:
    with torch.no_grad():
        next_value = policy.model.value(batch.next_obs)
    return bellman_loss(batch, critic_values(policy, batch.obs, batch.action), next_value)


def phases(policy: IQL) -> list[Phase]:
    if not isinstance(value := getattr(policy.model, "value", None), nn.Module):
        raise ConfigError(
            f"{type(policy).__name__}'s model needs `value`, a module with value(obs) -> [batch]. Add it."
        )
    actor = actor_phase(policy, actor_loss, exclude=value.parameters())
    return [Phase("value", value_loss, value.parameters()), actor, critic_phase(policy, critic_loss)]


def act(policy: IQL, step: Columns) -> dict[str, Tensor]:
    action = sample_action(policy, step)["action"]
    return {"action": action if is_discrete(policy) else policy.action_scale.to_env(action.clamp(-1, 1))}


IQLPolicy = build_policy(
    "IQLPolicy",
    settings=IQLSettings,
    validate_spaces=lambda policy: None if is_discrete(policy) else scale_actions(policy),
    make_model=make_model,
    optimizer_fn=phases,
    after_init=lambda policy: policy.add_target(policy.model.critics),
    action_sampler_fn=act,
    prepare_batch_fn=add_recorded_value,
    compile=True,
)
