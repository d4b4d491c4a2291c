"""An actor beside critics of its actions, for DDPG, TD3, SAC and CQL."""

from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from policies.core.settings import ModelSettings
from policies.networks.bounded import action_size
from policies.networks.encoders import encoder_and_sizes
from policies.networks.models import MLP


class ObservationNetwork(nn.Module):
    """Observations to [B, outputs]."""

    def __init__(self, space: Space, settings: ModelSettings, outputs: int, output_gain: float | None = None) -> None:
        super().__init__()
        self.encoder, hidden_sizes = encoder_and_sizes(space, settings)
        self.body = MLP([self.encoder.size, *hidden_sizes, outputs], settings.activation, output_gain)

    def forward(self, obs: Any) -> Tensor:
        return self.body(self.encoder(obs))


class ActionCritic(nn.Module):
    """Observations and [B, size] actions in [-1, 1], to [B]."""

    def __init__(self, space: Space, settings: ModelSettings, size: int) -> None:
        super().__init__()
        self.encoder, hidden_sizes = encoder_and_sizes(space, settings)
        # With no layer between, the best action would be the same for every image.
        self.body = MLP([self.encoder.size + size, *(hidden_sizes or [self.encoder.size]), 1], settings.activation)

    def forward(self, obs: Any, action: Tensor) -> Tensor:
        return self.body(torch.cat([self.encoder(obs), action], dim=1)).squeeze(1)


class ActorAndCritics(nn.Module):
    """They share no weights. For a Discrete space, a critic maps observations to a value for each action."""

    def __init__(
        self, observation_space: Space, action_space: Space, settings: ModelSettings, outputs: int, critics: int
    ) -> None:
        super().__init__()
        discrete = isinstance(action_space, spaces.Discrete)
        self.actor = ObservationNetwork(observation_space, settings, outputs, 0.01 if discrete else None)
        kind, size = (ObservationNetwork, outputs) if discrete else (ActionCritic, action_size(action_space))
        self.critics = nn.ModuleList(kind(observation_space, settings, size) for _ in range(critics))

    def forward(self, obs: Any) -> Tensor:
        return self.actor(obs)
