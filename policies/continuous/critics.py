"""The hooks and loss terms for an actor with critics of its actions.

Batches hold actions on the environment's scale. Actors and critics work in [-1, 1].
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from engine.config.schedules import value_at
from engine.data.columns import Columns
from engine.envs.spaces import leaf_spaces
from engine.errors import ConfigError
from policies.continuous.settings import CriticCountSettings, DDPGSettings, SACSettings
from policies.core.built import BuiltPolicy
from policies.core.hooks import Loss, LossFunction, Phase
from policies.core.learned_coefficient import LOG_SCALE
from policies.core.settings import PolicySettings
from policies.core.unused import LAYER_KEYS, refuse_unused
from policies.losses.temporal_difference import td_error
from policies.losses.weighting import weighted_mean
from policies.networks.bounded import ActionScale
from policies.networks.distributions import EpsilonGreedy
from policies.networks.layers import batch_norms, evaluating
from policies.networks.outputs import has_range

NETWORK_KEYS = (*LAYER_KEYS, "model.critic_hidden_sizes")


def is_discrete(policy: BuiltPolicy[PolicySettings]) -> bool:
    return isinstance(policy.action_space, spaces.Discrete)


def scale_actions(policy: BuiltPolicy[PolicySettings]) -> None:
    """A `validate_spaces` hook: it refuses actions with no bounds, and gives the policy its `action_scale`."""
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


def critic_phase(policy: BuiltPolicy[PolicySettings], loss_fn: LossFunction) -> Phase:
    """It trains `model.critics`."""
    return Phase("critic", loss_fn, _checked_critics(policy).parameters())


def actor_phase(
    policy: BuiltPolicy[PolicySettings], loss_fn: LossFunction, every: int = 1, exclude: Iterable[Tensor] = ()
) -> Phase:
    """It trains what is neither a critic's nor in `exclude`, so a shared part learns from the critics alone."""
    others, named = {*_checked_critics(policy).parameters(), *exclude}, policy.model.named_parameters()
    own = [parameter for name, parameter in named if parameter not in others and not name.endswith(LOG_SCALE)]
    if norms := batch_norms(policy.model.critics):
        loss_fn = partial(_by_running_statistics, norms, loss_fn)
    rate = "learning_rate" if getattr(policy.cfg.learn, "actor_learning_rate", None) is None else "actor_learning_rate"
    return Phase("actor", loss_fn, own, learning_rate=rate, every=every)


def _checked_critics(policy: BuiltPolicy[PolicySettings]) -> nn.ModuleList:
    name, critics = type(policy).__name__, getattr(policy.model, "critics", None)
    if policy.recurrent:
        raise ConfigError(f"{name} cannot train a recurrent model. Use env.frame_stack, or ppo.")
    if not isinstance(critics, nn.ModuleList) or not critics:
        call = "critic(obs) -> [batch, actions]" if is_discrete(policy) else "critic(obs, action) -> [batch]"
        raise ConfigError(f"{name}'s model needs `critics`, an nn.ModuleList of modules with {call}. Add it.")
    if isinstance(policy.cfg, CriticCountSettings) and len(critics) != policy.cfg.critic_count:
        refuse_unused(policy, ["twin", "critics"], "takes the critics that your own network has")
    return critics


def _by_running_statistics(
    norms: list[nn.Module], loss_fn: LossFunction, policy: BuiltPolicy, batch: Columns
) -> Loss | Tensor:
    """A batch's own mean would cancel any change that the actor made to all of its actions (Bhatt 2024)."""
    with evaluating(norms):
        return loss_fn(policy, batch)


def uniform_exploration(policy: BuiltPolicy[DDPGSettings | SACSettings], env_step: int) -> dict[str, float]:
    """An `exploration_fn`: the chance of a uniform action is 1 at first, and then `explore.epsilon`."""
    explore = policy.cfg.explore
    steps = policy.cfg.learn.warmup_steps if explore.random_steps is None else explore.random_steps
    return {"epsilon": 1.0 if env_step < steps else value_at(explore.epsilon, env_step)}


def critic_values(
    policy: BuiltPolicy[PolicySettings], obs: Any, action: Tensor, critics: Iterable[nn.Module] | None = None
) -> list[Tensor]:
    """Each critic's Q(obs, action), for actions as a batch holds them. By default the critics are the model's."""
    critics = policy.model.critics if critics is None else critics
    if is_discrete(policy):
        return [EpsilonGreedy(critic(obs), policy.action_space).value(action) for critic in critics]
    action = policy.action_scale.to_unit(action)
    return [critic(obs, action) for critic in critics]


def bellman_loss(batch: Columns, values: Sequence[Tensor], next_value: Tensor) -> Loss:
    """The squared error of the critics' `values`, averaged over critics and rows."""
    errors = torch.stack([td_error(value, batch.reward, batch.discount, next_value) for value in values])
    loss = weighted_mean(errors.square(), batch)
    return Loss(loss, {"q": values[0].mean(), "next_value": next_value.mean()}, errors.abs().mean(0))
