"""Q-learning with replay and a target network (Mnih 2015)."""

from typing import Any, cast

import torch
from gymnasium import spaces
from torch import Tensor, nn

from engine.data.columns import Columns
from engine.envs.spaces import parts_of
from engine.errors import ConfigError
from policies.core.builder import build_policy
from policies.core.built import BuiltPolicy
from policies.core.defaults import add_target
from policies.core.hooks import Loss, reads_settings
from policies.core.unused import LAYER_KEYS
from policies.losses.temporal_difference import huber, td_error
from policies.losses.weighting import weighted_mean
from policies.networks.distributions import EpsilonGreedy
from policies.networks.models import QNetwork
from policies.q_learning.settings import SimpleQSettings


def discrete_actions(policy: BuiltPolicy[SimpleQSettings]) -> None:
    space = policy.action_space
    if not isinstance(space, spaces.Discrete):
        parts_of(space)  # which refuses a space that no algorithm takes
        raise ConfigError(
            f"{type(policy).__name__} needs a Discrete action space, but this one is {space}. "
            "Use ppo, or pg, a2c, a3c, impala or appo, which all take it."
        )


@reads_settings(*LAYER_KEYS)
def q_network(policy: BuiltPolicy[SimpleQSettings]) -> nn.Module:
    return QNetwork(policy.input_space, policy.action_space, policy.cfg.model, dueling=False)


def q_values(
    policy: BuiltPolicy[SimpleQSettings], network: nn.Module, obs: Any, noise: Tensor | None = None
) -> EpsilonGreedy:
    """The Q-values of the model or its target, within the mask. `noise` is for a network with noisy layers."""
    return q_table(policy, obs, network(obs) if noise is None else network(obs, noise))


def q_table(policy: BuiltPolicy[SimpleQSettings], obs: Any, values: Tensor) -> EpsilonGreedy:
    return cast(EpsilonGreedy, policy.distribution(obs, values))


def q_loss(
    policy: BuiltPolicy[SimpleQSettings], batch: Columns, next_value: Tensor, noise: Tensor | None = None
) -> Loss:
    """Fit Q(obs, action) to the reward and the discounted `next_value`."""
    q = q_values(policy, policy.model, batch.obs, noise).value(batch.action)
    error = td_error(q, batch.reward, batch.discount, next_value)
    return Loss(weighted_mean(huber(error), batch), {"q": q.mean(), "next_value": next_value.mean()}, priorities=error)


def simple_q_loss(policy: BuiltPolicy[SimpleQSettings], batch: Columns) -> Loss:
    with torch.no_grad():
        next_value = q_values(policy, policy.target, batch.next_obs).best_value()
    return q_loss(policy, batch, next_value)


SimpleQPolicy = build_policy(
    "SimpleQPolicy",
    settings=SimpleQSettings,
    validate_spaces=discrete_actions,
    make_model=q_network,
    action_distribution=EpsilonGreedy,
    after_init=add_target,
    loss_fn=simple_q_loss,
    compile=True,
)
