"""A critic that sees every agent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from engine.envs.multi_agent import AgentSpaces
from engine.envs.spaces import no_action
from policies.networks.encoders import make_encoder
from policies.networks.flattening import Encoder, FlatEncoder
from policies.networks.layers import CRITIC_GAIN, HIDDEN_GAIN, activations_for
from policies.networks.models import make_mlp
from policies.networks.settings import HIDDEN_SIZES, ModelSettings, ValueModelSettings


class CentralCritic(nn.Module):
    """Two estimates of a row's return: from everyone's observations, and from those and the others' actions.

    The second is the better baseline. The first needs no action, so it is the one that can bootstrap at a cut.
    `others` has, under "0", "1" and so on, each other agent's `obs`, `action`, and whether it is `present`.
    """

    def __init__(self, own: AgentSpaces, others: Sequence[AgentSpaces], settings: ValueModelSettings) -> None:
        super().__init__()
        encoders = [_observation_encoder(each, own, settings) for each in (own, *others)]
        actions = [_action_encoder(each.action_space) for each in others]
        self.encoders, self.actions = nn.ModuleList(encoders), nn.ModuleList(actions)
        sizes = settings.critic_sizes(settings.hidden_sizes or HIDDEN_SIZES)
        self.body = make_mlp([sum(each.size for each in encoders) + len(others), *sizes], settings, HIDDEN_GAIN)
        (self.activation,) = activations_for(sizes[-1:], settings.activation, settings.built_in.norm)
        self.head = make_mlp([sizes[-1], 1], settings, CRITIC_GAIN)
        self.correction = make_mlp([sizes[-1] + sum(each.size for each in actions), sizes[-1], 1], settings, 0.01)

    def forward(self, obs: Any, others: Any) -> tuple[Tensor, Tensor]:
        features = self._features(obs, others)
        value = self.head(features).squeeze(1)
        actions = [_if_present(encode, others[str(index)], "action") for index, encode in enumerate(self.actions)]
        return value, value + self.correction(torch.cat([features, *actions], dim=1)).squeeze(1)

    def value(self, obs: Any, others: Any) -> Tensor:
        return self.head(self._features(obs, others)).squeeze(1)

    def _features(self, obs: Any, others: Any) -> Tensor:
        own, *rest = self.encoders
        parts = [own(obs)]
        for index, encode in enumerate(rest):
            other = others[str(index)]
            parts += [_if_present(encode, other, "obs"), other["present"].float().unsqueeze(1)]
        return self.activation(self.body(torch.cat(parts, dim=1)))


def _if_present(encode: nn.Module, other: Any, column: str) -> Tensor:
    return encode(other[column]) * other["present"].float().unsqueeze(1)


def _observation_encoder(agent: AgentSpaces, own: AgentSpaces, settings: ModelSettings) -> Encoder:
    """A user's encoder was written for this policy's observations, and may not fit another kind."""
    if settings.has_own_encoder and agent.observation_space != own.observation_space:
        settings = ModelSettings()
    return make_encoder(agent.observation_space, settings, agent.action_space)


def _action_encoder(space: Space) -> FlatEncoder:
    """A policy holds a Dict or Tuple action as one flat vector."""
    return FlatEncoder(spaces.Box(-np.inf, np.inf, no_action(space).shape) if space.shape is None else space)
