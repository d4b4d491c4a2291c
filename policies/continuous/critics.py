"""The hooks and loss terms that DDPG, TD3, SAC and CQL share.

Batches hold actions on the environment's scale. Actors and critics work in [-1, 1].
"""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from engine.config.schedules import value_at
from engine.data.columns import Columns
from engine.envs.spaces import leaf_spaces
from engine.errors import ConfigError
from policies.core.built import BuiltPolicy
from policies.core.hooks import Hook, Loss, Phase
from policies.core.unused import LAYER_KEYS, refuse_changed
from policies.losses.temporal_difference import td_error
from policies.losses.weighting import weighted_mean
from policies.networks.bounded import ActionScale
from policies.networks.critics import ActorAndCritics
from policies.networks.distributions import EpsilonGreedy
from policies.networks.layers import batch_norms, evaluating
from policies.networks.outputs import has_range

NETWORK_KEYS = (*LAYER_KEYS, "model.critic_hidden_sizes")


def is_discrete(policy: Any) -> bool:
    return isinstance(policy.action_space, spaces.Discrete)


def bounded_actions(policy: Any) -> None:
    name, space = type(policy).__name__, policy.action_space
    for _, leaf in leaf_spaces(space):
        if not isinstance(leaf, spaces.Box) or not leaf.low.size:
            others = "sac, dqn or ppo" if is_discrete(policy) else "ppo"
            raise ConfigError(f"{name} cannot act in {space}: {leaf} is not a Box of numbers. Use {others}.")
        if not (has_range(leaf) | (leaf.low == leaf.high).ravel()).all():
            raise ConfigError(
                f"{name} spreads its actions between their bounds, but those of {leaf} are infinite or over a "
                "million apart. Give the Box the bounds that matter, or use ppo."
            )
    policy.action_scale = ActionScale(space).to(policy.device)


def actor_and_critics(policy: Any, distribution: Any) -> tuple[nn.Module, Any]:
    outputs, cfg = distribution.input_size(policy.action_space), policy.cfg
    model = ActorAndCritics(policy.input_space, policy.action_space, cfg.model, outputs, cfg.critic_count)
    return model, distribution


def check_critics(policy: Any) -> None:
    name, critics = type(policy).__name__, getattr(policy.model, "critics", None)
    if policy.recurrent:
        raise ConfigError(f"{name} cannot train a recurrent model. Use env.frame_stack, or ppo.")
    if not isinstance(critics, nn.ModuleList) or not critics:
        call = "critic(obs) -> [batch, actions]" if is_discrete(policy) else "critic(obs, action) -> [batch]"
        raise ConfigError(f"{name}'s model needs `critics`, an nn.ModuleList of modules with {call}. Add it.")
    if len(critics) != policy.cfg.critic_count:
        refuse_changed(policy, ["twin", "critics"], "takes the critics that your own network has")


def critic_phase(policy: Any, loss_fn: Hook) -> Phase:
    return Phase("critic", loss_fn, policy.model.critics.parameters())


def actor_rate(policy: Any) -> str:
    return "learning_rate" if policy.cfg.learn.actor_learning_rate is None else "actor_learning_rate"


def actor_phase(policy: Any, loss_fn: Hook, every: int = 1) -> Phase:
    """It trains what is not a critic's, so a part that they share learns from the critics alone."""
    others, named = set(policy.model.critics.parameters()), policy.model.named_parameters()
    own = [parameter for name, parameter in named if parameter not in others and not name.endswith("_log_scale")]
    if isinstance(policy.model, ActorAndCritics) and (norms := batch_norms(policy.model.critics)):
        loss_fn = partial(_by_running_statistics, norms, loss_fn)
    return Phase("actor", loss_fn, own, learning_rate=actor_rate(policy), every=every)


def _by_running_statistics(norms: list[nn.Module], loss_fn: Hook, policy: BuiltPolicy, batch: Columns) -> Loss | Tensor:
    """A batch's own mean would cancel any change that the actor made to all of its actions (Bhatt 2024)."""
    with evaluating(norms):
        return loss_fn(policy, batch)


def random_action_share(policy: Any, env_step: int) -> dict[str, float]:
    explore = policy.cfg.explore
    steps = policy.cfg.learn.warmup_steps if explore.random_steps is None else explore.random_steps
    return {"epsilon": 1.0 if env_step < steps else value_at(explore.epsilon, env_step)}


def normal_draws(policy: Any, *shape: int) -> Any:
    """One for each component of each of `shape` actions."""
    return policy.rng.standard_normal((*shape, len(policy.action_scale.centre)), "float32")


def no_noise(policy: Any) -> np.ndarray:
    return np.zeros(len(policy.action_scale.centre), np.float32)


def lowest(values: Iterable[Tensor]) -> Tensor:
    return reduce(torch.minimum, values)


def values_of_actions_taken(policy: Any, batch: Columns) -> list[Tensor]:
    """Each critic's Q(obs, action)."""
    if is_discrete(policy):
        tables = [critic(batch.obs) for critic in policy.model.critics]
        return [EpsilonGreedy(table, policy.action_space).value(batch.action) for table in tables]
    action = policy.action_scale.to_unit(batch.action)
    return [critic(batch.obs, action) for critic in policy.model.critics]


def bellman_loss(batch: Columns, values: list[Tensor], next_value: Tensor) -> Loss:
    """The squared error of the critics' `values`, averaged over critics and rows."""
    errors = torch.stack([td_error(value, batch.reward, batch.discount, next_value) for value in values])
    loss = weighted_mean(errors.square(), batch)
    return Loss(loss, {"q": values[0].mean(), "next_value": next_value.mean()}, errors.abs().mean(0))
