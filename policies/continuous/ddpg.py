"""DDPG (Lillicrap 2016), and TD3 (Fujimoto 2018), which adds twin critics, a smoothed target and a delayed actor."""

from functools import reduce
from typing import Any, cast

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
from policies.core.unused import refuse_unused
from policies.networks.bounded import Deterministic, action_size
from policies.networks.critics import ActorAndCritics


@reads_settings(*critics.NETWORK_KEYS)
def make_model(policy: BuiltPolicy[DDPGSettings]) -> tuple[nn.Module, type[Deterministic]]:
    cfg, space = policy.cfg, policy.action_space
    return ActorAndCritics(policy.input_space, space, cfg.model, action_size(space), cfg.critic_count), Deterministic


def critic_loss(policy: BuiltPolicy[DDPGSettings], batch: Columns) -> Loss:
    with torch.no_grad():
        limit = policy.coefs.target_noise_clip
        smoothing = (policy.coefs.target_noise * batch.next_normal).clamp(-limit, limit)
        target = cast(Deterministic, policy.distribution(batch.next_obs, policy.target(batch.next_obs)))
        next_action = target.shifted(smoothing)
        next_value = reduce(torch.minimum, (critic(batch.next_obs, next_action) for critic in policy.target.critics))
    return critics.bellman_loss(batch, critics.critic_values(policy, batch.obs, batch.action), next_value)


def actor_loss(policy: BuiltPolicy[DDPGSettings], batch: Columns) -> Tensor:
    return -policy.model.critics[0](batch.obs, policy.distribution(batch.obs).mode()).mean()


def draws(policy: BuiltPolicy[DDPGSettings], rows: int) -> dict[str, np.ndarray]:
    return {"next_normal": policy.rng.standard_normal((rows, policy.action_scale.size), np.float32)}


def phases(policy: BuiltPolicy[DDPGSettings]) -> list[Phase]:
    delay = policy.cfg.learn.actor_period
    return [critics.critic_phase(policy, critic_loss), critics.actor_phase(policy, actor_loss, every=delay)]


def act(policy: BuiltPolicy[DDPGSettings], step: Columns) -> dict[str, Any]:
    """Ornstein-Uhlenbeck noise keeps 1 - theta of its last value, which is the step's state."""
    distribution, offset = policy.distribution(step.obs), step.get("state")
    if step.explore:
        fresh = step.exploration["sigma"] * step.noise["normal"]
        offset = fresh if offset is None else offset - step.exploration["theta"] * offset + fresh
        action = distribution.sample(step.noise, offset=offset, epsilon=step.exploration["epsilon"])
    else:
        action = distribution.mode()
    return {"action": policy.action_scale.to_env(action), **({"state": offset} if "state" in step else {})}


def exploration(policy: BuiltPolicy[DDPGSettings], env_step: int) -> dict[str, float]:
    names = ["sigma"] if policy.cfg.action_noise == "gaussian" else ["sigma", "theta"]
    own = {name: value_at(getattr(policy.cfg.explore, name), env_step) for name in names}
    return {**critics.uniform_exploration(policy, env_step), **own}


def initial_noise(policy: BuiltPolicy[DDPGSettings]) -> np.ndarray | None:
    return None if policy.cfg.action_noise == "gaussian" else np.zeros(policy.action_scale.size, np.float32)


def finish(policy: BuiltPolicy[DDPGSettings]) -> None:
    policy.add_target()
    if policy.cfg.action_noise == "gaussian":
        refuse_unused(policy, ["explore.theta"], "has Gaussian noise (policy.action_noise)")
    if not policy.cfg.learn.target_noise:
        refuse_unused(policy, ["learn.target_noise_clip"], "adds no noise to its target (policy.learn.target_noise)")


DDPGPolicy = build_policy(
    "DDPGPolicy",
    settings=DDPGSettings,
    validate_spaces=critics.scale_actions,
    make_model=make_model,
    action_distribution=Deterministic,
    optimizer_fn=phases,
    after_init=finish,
    exploration_fn=exploration,
    initial_state_fn=initial_noise,
    action_sampler_fn=act,
    noise_fn=draws,
    compile=True,
)
TD3Policy = DDPGPolicy.with_updates("TD3Policy", settings=TD3Settings)
