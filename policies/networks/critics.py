"""An actor beside critics of its actions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from engine.errors import ConfigError
from policies.networks.bounded import action_size
from policies.networks.encoders import encoder_and_sizes
from policies.networks.flattening import Encoder
from policies.networks.layers import ACTOR_GAIN, CRITIC_GAIN
from policies.networks.models import make_mlp
from policies.networks.settings import Init, ModelSettings, ValueModelSettings

MakeBody = Callable[[Sequence[int]], nn.Module]  # from the sizes of the inputs, the hidden layers and the outputs


class ObservationNetwork(nn.Module):
    """Observations to [B, outputs]."""

    def __init__(self, encoder: Encoder, body: nn.Module) -> None:
        super().__init__()
        self.encoder, self.body = encoder, body

    def forward(self, obs: Any) -> Tensor:
        return self.body(self.encoder(obs))


class ActionCritic(nn.Module):
    """Observations and [B, size] actions in [-1, 1], to [B], or to [B, outputs] if the body has several."""

    def __init__(self, encoder: Encoder, body: nn.Module) -> None:
        super().__init__()
        self.encoder, self.body = encoder, body

    def forward(self, obs: Any, action: Tensor) -> Tensor:
        return self.body(torch.cat([self.encoder(obs), action], dim=1)).squeeze(1)


class ActorAndCritics(nn.Module):
    """They share no weights. For a Discrete space, a critic maps observations to a value for each action.

    `actor_body` and `critic_body` build what follows an encoder, in place of the dense layers of `settings`.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        settings: ModelSettings,
        outputs: int,
        critics: int = 2,
        *,
        critic_outputs: int = 1,
        actor_body: MakeBody | None = None,
        critic_body: MakeBody | None = None,
    ) -> None:
        super().__init__()
        encoder, sizes = encoder_and_sizes(observation_space, settings, action_space)
        auto: Init = "orthogonal" if isinstance(action_space, spaces.Discrete) else "uniform"
        actor_body = actor_body or partial(make_mlp, settings=settings, gain=ACTOR_GAIN, auto=auto)
        self.actor = ObservationNetwork(encoder, actor_body([encoder.size, *sizes, outputs]))
        self.critics = nn.ModuleList(
            make_critic(observation_space, action_space, settings, critic_outputs, critic_body) for _ in range(critics)
        )

    def forward(self, obs: Any) -> Tensor:
        return self.actor(obs)


def make_value_network(space: Space, settings: ModelSettings, action_space: Space | None = None) -> nn.Module:
    """Observations in `space` to [B], with an encoder of its own and a critic's dense layers."""
    encoder, sizes = encoder_and_sizes(space, settings, action_space)
    body = make_mlp([encoder.size, *settings.critic_sizes(sizes), 1], settings, CRITIC_GAIN, auto="uniform")
    return nn.Sequential(encoder, body, nn.Flatten(0))


def make_critic(
    observation_space: Space,
    action_space: Space,
    settings: ModelSettings,
    outputs: int = 1,
    body: MakeBody | None = None,
) -> ObservationNetwork | ActionCritic:
    encoder, actor_sizes = encoder_and_sizes(observation_space, settings, action_space)
    hidden_sizes = settings.critic_sizes(actor_sizes)
    body = body or partial(make_mlp, settings=settings, gain=CRITIC_GAIN, auto="uniform")
    if isinstance(action_space, spaces.Discrete):
        return ObservationNetwork(encoder, body([encoder.size, *hidden_sizes, int(action_space.n) * outputs]))
    # With no layer between, the best action would be the same for every observation.
    if isinstance(settings, ValueModelSettings) and settings.built_in.critic_hidden_sizes == ():
        raise ConfigError("policy.model.critic_hidden_sizes is empty, but a critic of actions needs a layer. Give one.")
    sizes = [encoder.size + action_size(action_space), *(hidden_sizes or [encoder.size]), outputs]
    return ActionCritic(encoder, body(sizes))
