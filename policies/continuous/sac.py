"""Soft actor-critic (Haarnoja 2018), with exact sums in place of samples for Discrete actions (Christodoulou 2019).

It uses public names alone, so a copy of this file is a start for a variant.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from engine import Columns
from policies import (
    ActionDistribution,
    ActorAndCritics,
    BuiltPolicy,
    Categorical,
    CQLSettings,
    LearnedCoefficient,
    Loss,
    Phase,
    SACSettings,
    SquashedGaussian,
    actor_phase,
    bellman_loss,
    build_policy,
    critic_phase,
    critic_values,
    refuse_unused,
    sample_action,
    scale_actions,
    uniform_exploration,
)

SAC = BuiltPolicy[SACSettings]
Soft = BuiltPolicy[SACSettings | CQLSettings]  # CQL learns with these functions too
SoftLoss = Callable[[Any, Columns], Loss]
TEMPERATURE = LearnedCoefficient("temperature")


def is_discrete(policy: Soft) -> bool:
    return isinstance(policy.action_space, spaces.Discrete)


def make_model(policy: Soft) -> tuple[nn.Module, type[ActionDistribution]]:
    cfg, distribution = policy.cfg, Categorical if is_discrete(policy) else SquashedGaussian
    outputs = distribution.input_size(policy.action_space)
    return ActorAndCritics(policy.input_space, policy.action_space, cfg.model, outputs, cfg.critic_count), distribution


# The soft value, V(s) = E[min Q(s, a) - temperature * log π(a|s)]


def value_and_entropy(policy: Soft, critics: nn.ModuleList, obs: Any, normal: Any) -> tuple[Tensor, Tensor]:
    """For each row, the lowest critic's value of the policy's action, and -log π of it, both in expectation."""
    distribution = policy.distribution(obs)
    if isinstance(distribution, Categorical):
        values = reduce(torch.minimum, (critic(obs) for critic in critics))
        return (distribution.probs() * values).sum(1), distribution.entropy()
    action, log_prob = distribution.sample_with_log_prob(normal)
    return reduce(torch.minimum, (critic(obs, action) for critic in critics)), -log_prob


def draws(policy: Soft, rows: int) -> dict[str, np.ndarray]:
    """The noise of the reparameterised actions, at `obs` and at `next_obs`."""
    names = () if is_discrete(policy) else ("normal", "next_normal")
    return {name: policy.rng.standard_normal((rows, policy.action_scale.size), np.float32) for name in names}


# The critics fit Q(s, a) to r + discount * V(s'), by the target critics


@torch.no_grad()
def next_value(policy: Soft, batch: Columns) -> Tensor:
    value, entropy = value_and_entropy(policy, policy.target, batch.next_obs, batch.get("next_normal"))
    return value + TEMPERATURE.value(policy) * entropy if policy.cfg.backup_entropy else value


def critic_loss(policy: Soft, batch: Columns) -> Loss:
    return bellman_loss(batch, critic_values(policy, batch.obs, batch.action), next_value(policy, batch))


# The actor maximises V(s)


def actor_loss(policy: Soft, batch: Columns) -> Loss:
    value, entropy = value_and_entropy(policy, policy.model.critics, batch.obs, batch.get("normal"))
    return soft_actor_loss(policy, batch, value, entropy)


def soft_actor_loss(policy: Soft, batch: Columns, value: Tensor, entropy: Tensor) -> Loss:
    """From each row's value of the policy's action, and -log π of it."""
    batch["entropy"], temperature = entropy.detach(), TEMPERATURE.value(policy)  # the next phase reads the first
    return Loss(-(value + temperature * entropy).mean(), {"entropy": entropy.mean(), "temperature": temperature})


# The temperature falls while the entropy is above its target, and rises while it is below


def temperature_loss(policy: Soft, batch: Columns) -> Tensor:
    return TEMPERATURE.log_scale(policy) * (batch.entropy - target_entropy(policy, batch)).mean()


def target_entropy(policy: Soft, batch: Columns) -> Tensor | float:
    if policy.cfg.learn.target_entropy is not None:
        return policy.coefs.target_entropy
    if not isinstance(policy.action_space, spaces.Discrete):
        return policy.cfg.entropy_per_component * policy.action_scale.size
    uniform = torch.zeros(len(batch.entropy), int(policy.action_space.n), device=policy.device)
    return 0.5 * policy.distribution(batch.obs, uniform).entropy()  # of the allowed actions, under a mask


# An update takes those three steps in turn


def soft_phases(
    policy: Soft, critic_loss: SoftLoss = critic_loss, actor_loss: SoftLoss = actor_loss, actor_period: int = 1
) -> list[Phase]:
    """A variant gives its own losses. The actor's must come from `soft_actor_loss`."""
    critic, actor = critic_phase(policy, critic_loss), actor_phase(policy, actor_loss, every=actor_period)
    if policy.cfg.auto_temperature:
        return [critic, actor, TEMPERATURE.phase(policy, temperature_loss, actor.learning_rate, every=actor_period)]
    refuse_unused(policy, ["learn.target_entropy"], "does not tune its temperature (policy.auto_temperature)")
    return [critic, actor]


# Acting


def act(policy: SAC, step: Columns) -> dict[str, Tensor]:
    """Correlated draws tend to unit variance, so each action still follows the policy. The last one is the state."""
    if "state" in step and step.explore:
        kept = policy.cfg.explore.correlation
        step["state"] = kept * step.state + math.sqrt(1 - kept**2) * step.noise["normal"]
        step["noise"] = {**step.noise, "normal": step.state}
    action = sample_action(policy, step)["action"]
    action = action if is_discrete(policy) else policy.action_scale.to_env(action)
    return {"action": action, **({"state": step.state} if "state" in step else {})}


def initial_noise(policy: SAC) -> np.ndarray | None:
    return np.zeros(policy.action_scale.size, np.float32) if policy.cfg.explore.correlation else None


def exploration(policy: SAC, env_step: int) -> dict[str, float]:
    return {} if is_discrete(policy) else uniform_exploration(policy, env_step)


def check_actions(policy: Soft) -> None:
    if not is_discrete(policy):
        scale_actions(policy)
    elif policy.hooks.exploration_fn is exploration:
        keys = ["explore.random_steps", "explore.epsilon", "explore.correlation"]
        refuse_unused(policy, keys, "explores Discrete actions by sampling them, and starts out uniform")


SACPolicy: type[SAC] = build_policy(
    "SACPolicy",
    settings=SACSettings,
    validate_spaces=check_actions,
    make_model=make_model,
    before_loss_init=TEMPERATURE.add_to,
    optimizer_fn=soft_phases,
    after_init=lambda policy: policy.add_target(policy.model.critics),
    exploration_fn=exploration,
    initial_state_fn=initial_noise,
    action_sampler_fn=act,
    noise_fn=draws,
    compile=True,
)
