"""Q-learning with replay and a target network (Mnih 2015)."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from engine.data.columns import Columns
from engine.errors import ConfigError
from policies.builder import build_policy
from policies.hooks import Loss
from policies.losses.temporal_difference import huber, td_error
from policies.networks.distributions import EpsilonGreedy
from policies.networks.models import QNetwork
from policies.settings import SimpleQSettings


def discrete_actions(policy: Any) -> None:
    space = policy.action_space
    if not isinstance(space, spaces.Discrete):
        fix = "Use ppo or pg, which handle a Box" if isinstance(space, spaces.Box) else "Wrap it as one Discrete"
        raise ConfigError(f"{type(policy).__name__} needs a Discrete action space, but this one is {space}. {fix}.")


def q_network(policy: Any, dueling: bool = False) -> nn.Module:
    return QNetwork(policy.observation_space, policy.action_space, policy.cfg.model, dueling)


def add_target(policy: Any) -> None:
    policy.add_target()


def q_loss(policy: Any, batch: Columns, next_value: Tensor) -> Loss:
    """Fit Q(obs, action) to the reward and the discounted `next_value`."""
    q = policy.distribution(batch.obs).value(batch.action)
    error = td_error(q, batch.reward, batch.discount, next_value)
    losses = huber(error) * batch.weight if "weight" in batch else huber(error)
    return Loss(losses.mean(), {"q": q.mean(), "next_value": next_value.mean()}, priorities=error)


def simple_q_loss(policy: Any, batch: Columns) -> Loss:
    with torch.no_grad():
        next_value = policy.target(batch.next_obs).amax(1)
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
