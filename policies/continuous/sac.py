"""Soft actor-critic (Haarnoja 2018), with exact sums in place of samples for Discrete actions (Christodoulou 2019)."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.data.columns import Columns
from policies.continuous import critics
from policies.continuous.settings import SACSettings
from policies.core.builder import build_policy
from policies.core.defaults import sample_action
from policies.core.hooks import Hook, Loss, Phase, reads_settings
from policies.core.unused import refuse_changed
from policies.networks.bounded import SquashedGaussian, action_size
from policies.networks.distributions import Categorical


def value_and_entropy(policy: Any, judges: nn.ModuleList, obs: Any, normal: Tensor | None) -> tuple[Tensor, Tensor]:
    """For each row, the lowest critic's value of the policy's action, and -log π of it, both in expectation."""
    distribution = policy.distribution(obs)
    if critics.is_discrete(policy):
        values = critics.lowest(critic(obs) for critic in judges)
        return (distribution.scores.softmax(1) * values).sum(1), distribution.entropy()
    action, log_prob = distribution.sample_with_log_prob(normal)
    return critics.lowest(critic(obs, action) for critic in judges), -log_prob


@torch.no_grad()
def next_value(policy: Any, batch: Columns) -> Tensor:
    value, entropy = value_and_entropy(policy, policy.target, batch.next_obs, batch.get("next_normal"))
    return value + tuned(policy, "temperature") * entropy if policy.cfg.backup_entropy else value


def critic_loss(policy: Any, batch: Columns) -> Loss:
    return critics.bellman_loss(batch, critics.values_of_actions_taken(policy, batch), next_value(policy, batch))


def actor_loss(policy: Any, batch: Columns) -> Loss:
    value, entropy = value_and_entropy(policy, policy.model.critics, batch.obs, batch.get("normal"))
    return soft_loss(policy, batch, value, entropy)


def soft_loss(policy: Any, batch: Columns, worth: Tensor, entropy: Tensor) -> Loss:
    batch["entropy"], temperature = entropy.detach(), tuned(policy, "temperature")  # the next phase reads the first
    return Loss(-(worth + temperature * entropy).mean(), {"entropy": entropy.mean(), "temperature": temperature})


def temperature_loss(policy: Any, batch: Columns) -> Tensor:
    return log_scale(policy, "temperature") * (batch.entropy - target_entropy(policy, batch)).mean()


def target_entropy(policy: Any, batch: Columns) -> Tensor | float:
    if policy.cfg.learn.target_entropy is not None:
        return policy.coefs.target_entropy
    if not critics.is_discrete(policy):
        return -action_size(policy.action_space)
    uniform = torch.zeros(len(batch.entropy), int(policy.action_space.n), device=policy.device)
    return 0.5 * policy.distribution(batch.obs, uniform).entropy()  # of the allowed actions, under a mask


def tuned(policy: Any, name: str) -> Tensor:
    """A coefficient of `policy.learn`, times its learned factor if a phase tunes it. It carries no gradient."""
    setting = getattr(policy.coefs, name)
    return setting * log_scale(policy, name).detach().exp() if name in policy.optimizers else setting


def add_log_scales(policy: Any, *names: str) -> None:
    """They live in the model, so that they are saved and sent with its weights."""
    critics.check_critics(policy)
    for name in names:
        policy.model.register_parameter(f"{name}_log_scale", nn.Parameter(torch.zeros((), device=policy.device)))


def log_scale(policy: Any, name: str) -> Tensor:
    return getattr(policy.model, f"{name}_log_scale")


def tuning_phase(policy: Any, name: str, loss_fn: Hook, learning_rate: str) -> Phase:
    return Phase(name, loss_fn, [log_scale(policy, name)], learning_rate=learning_rate)


def phases(policy: Any, for_critics: Hook = critic_loss, for_actor: Hook = actor_loss) -> list[Phase]:
    usual = [critics.critic_phase(policy, for_critics), critics.actor_phase(policy, for_actor)]
    if not policy.cfg.auto_temperature:
        refuse_changed(policy, ["learn.target_entropy"], "does not tune its temperature (policy.auto_temperature)")
        return usual
    return [*usual, tuning_phase(policy, "temperature", temperature_loss, critics.actor_rate(policy))]


def act(policy: Any, step: Columns) -> dict[str, Any]:
    """Correlated draws tend to unit variance, so each action still follows the policy. The last one is the state."""
    if "state" in step and step.explore:
        kept = policy.cfg.explore.correlation
        step["state"] = kept * step.state + math.sqrt(1 - kept**2) * step.noise["normal"]
        step["noise"] = {**step.noise, "normal": step.state}
    action = sample_action(policy, step)["action"]
    action = action if critics.is_discrete(policy) else policy.action_scale.to_env(action)
    return {"action": action, **({"state": step.state} if "state" in step else {})}


def initial_noise(policy: Any) -> np.ndarray | None:
    return critics.no_noise(policy) if policy.cfg.explore.correlation else None


def exploration(policy: Any, env_step: int) -> dict[str, float]:
    return {} if critics.is_discrete(policy) else critics.random_action_share(policy, env_step)


def draws(policy: Any, rows: int) -> dict[str, Any]:
    names = () if critics.is_discrete(policy) else ("normal", "next_normal")
    return {name: critics.normal_draws(policy, rows) for name in names}


def check_actions(policy: Any) -> None:
    if not critics.is_discrete(policy):
        critics.bounded_actions(policy)
    elif policy.hooks.exploration_fn is exploration:
        keys = ["explore.random_steps", "explore.epsilon", "explore.correlation"]
        refuse_changed(policy, keys, "explores Discrete actions by sampling them, and starts out uniform")


@reads_settings(*critics.NETWORK_KEYS)
def make_model(policy: Any) -> tuple[nn.Module, Any]:
    return critics.actor_and_critics(policy, Categorical if critics.is_discrete(policy) else SquashedGaussian)


SACPolicy = build_policy(
    "SACPolicy",
    settings=SACSettings,
    validate_spaces=check_actions,
    make_model=make_model,
    before_loss_init=lambda policy: add_log_scales(policy, "temperature"),
    optimizer_fn=phases,
    after_init=lambda policy: policy.add_target(policy.model.critics),
    exploration_fn=exploration,
    initial_state_fn=initial_noise,
    action_sampler_fn=act,
    noise_fn=draws,
    compile=True,
)
