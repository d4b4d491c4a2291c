"""DDPG (Lillicrap 2016), and TD3 (Fujimoto 2018), which adds twin critics, a smoothed target and a delayed actor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.config.schedules import value_at
from engine.data.columns import Columns
from policies.continuous import critics
from policies.continuous.settings import DDPGSettings, TD3Settings
from policies.core.builder import build_policy
from policies.core.built import BuiltPolicy
from policies.core.hooks import Loss, Phase, reads_settings
from policies.core.unused import refuse_changed
from policies.networks.bounded import Deterministic


@reads_settings(*critics.NETWORK_KEYS)
def make_model(policy: BuiltPolicy) -> tuple[nn.Module, type[Deterministic]]:
    return critics.actor_and_critics(policy, Deterministic)


def critic_loss(policy: Any, batch: Columns) -> Loss:
    with torch.no_grad():
        limit = policy.coefs.target_noise_clip
        smoothing = (policy.coefs.target_noise * batch.next_normal).clamp(-limit, limit)
        next_action = policy.distribution(batch.next_obs, policy.target(batch.next_obs)).shifted(smoothing)
        next_value = critics.lowest(critic(batch.next_obs, next_action) for critic in policy.target.critics)
    return critics.bellman_loss(batch, critics.values_of_actions_taken(policy, batch), next_value)


def actor_loss(policy: Any, batch: Columns) -> Tensor:
    return -policy.model.critics[0](batch.obs, policy.distribution(batch.obs).mode()).mean()


def phases(policy: Any) -> list[Phase]:
    delay = policy.cfg.learn.actor_period
    return [critics.critic_phase(policy, critic_loss), critics.actor_phase(policy, actor_loss, every=delay)]


def act(policy: Any, step: Columns) -> dict[str, Tensor]:
    """Ornstein-Uhlenbeck noise keeps 1 - theta of its last value, which is the step's state."""
    distribution, offset = policy.distribution(step.obs), step.get("state")
    if step.explore:
        fresh = step.exploration["sigma"] * step.noise["normal"]
        offset = fresh if offset is None else offset - step.exploration["theta"] * offset + fresh
        action = distribution.sample(step.noise, offset=offset, epsilon=step.exploration["epsilon"])
    else:
        action = distribution.mode()
    return {"action": policy.action_scale.to_env(action), **({"state": offset} if "state" in step else {})}


def exploration(policy: Any, env_step: int) -> dict[str, float]:
    names = ["sigma"] if policy.cfg.action_noise == "gaussian" else ["sigma", "theta"]
    own = {name: value_at(getattr(policy.cfg.explore, name), env_step) for name in names}
    return {**critics.random_action_share(policy, env_step), **own}


def initial_noise(policy: Any) -> np.ndarray | None:
    return None if policy.cfg.action_noise == "gaussian" else critics.no_noise(policy)


def finish(policy: Any) -> None:
    policy.add_target()
    if policy.cfg.action_noise == "gaussian":
        refuse_changed(policy, ["explore.theta"], "has Gaussian noise (policy.action_noise)")
    if not policy.cfg.learn.target_noise:
        refuse_changed(policy, ["learn.target_noise_clip"], "adds no noise to its target (policy.learn.target_noise)")


DDPGPolicy = build_policy(
    "DDPGPolicy",
    settings=DDPGSettings,
    validate_spaces=critics.bounded_actions,
    make_model=make_model,
    action_distribution=Deterministic,
    before_loss_init=critics.check_critics,
    optimizer_fn=phases,
    after_init=finish,
    exploration_fn=exploration,
    initial_state_fn=initial_noise,
    action_sampler_fn=act,
    noise_fn=lambda policy, rows: {"next_normal": critics.normal_draws(policy, rows)},
    compile=True,
)
TD3Policy = DDPGPolicy.with_updates("TD3Policy", settings=TD3Settings)
