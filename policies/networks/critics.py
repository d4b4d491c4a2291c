"""An actor beside critics of its actions."""

from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from engine.errors import ConfigError
from policies.networks.bounded import action_size
from policies.networks.encoders import encoder_and_sizes
from policies.networks.flattening import Encoder
from policies.networks.layers import ACTOR_GAIN, CRITIC_GAIN
from policies.networks.models import MLP, make_mlp
from policies.networks.settings import Init, ModelSettings, ValueModelSettings


class ObservationNetwork(nn.Module):
    """Observations to [B, outputs]."""

    def __init__(self, encoder: Encoder, body: MLP) -> None:
        super().__init__()
        self.encoder, self.body = encoder, body

    def forward(self, obs: Any) -> Tensor:
        return self.body(self.encoder(obs))


class ActionCritic(nn.Module):
    """Observations and [B, size] actions in [-1, 1], to [B]."""

    def __init__(self, encoder: Encoder, body: MLP) -> None:
        super().__init__()
        self.encoder, self.body = encoder, body

    def forward(self, obs: Any, action: Tensor) -> Tensor:
        return self.body(torch.cat([self.encoder(obs), action], dim=1)).squeeze(1)


class ActorAndCritics(nn.Module):
    """They share no weights. For a Discrete space, a critic maps observations to a value for each action."""

    def __init__(
        self, observation_space: Space, action_space: Space, settings: ModelSettings, outputs: int, critics: int = 2
    ) -> None:
        super().__init__()
        encoder, sizes = encoder_and_sizes(observation_space, settings, action_space)
        auto: Init = "orthogonal" if isinstance(action_space, spaces.Discrete) else "uniform"
        self.actor = ObservationNetwork(encoder, make_mlp([encoder.size, *sizes, outputs], settings, ACTOR_GAIN, auto))
        self.critics = nn.ModuleList(make_critic(observation_space, action_space, settings) for _ in range(critics))

    def forward(self, obs: Any) -> Tensor:
        return self.actor(obs)


def make_critic(
    observation_space: Space, action_space: Space, settings: ModelSettings
) -> ObservationNetwork | ActionCritic:
    encoder, actor_sizes = encoder_and_sizes(observation_space, settings, action_space)
    hidden_sizes = settings.critic_sizes(actor_sizes)
    if isinstance(action_space, spaces.Discrete):
        sizes = [encoder.size, *hidden_sizes, int(action_space.n)]
        return ObservationNetwork(encoder, make_mlp(sizes, settings, CRITIC_GAIN, auto="uniform"))
    # With no layer between, the best action would be the same for every observation.
    if isinstance(settings, ValueModelSettings) and settings.built_in.critic_hidden_sizes == ():
        raise ConfigError("policy.model.critic_hidden_sizes is empty, but a critic of actions needs a layer. Give one.")
    sizes = [encoder.size + action_size(action_space), *(hidden_sizes or [encoder.size]), 1]
    return ActionCritic(encoder, make_mlp(sizes, settings, CRITIC_GAIN, auto="uniform"))
