"""Actor-critic networks whose two heads read one trunk: those with convolutions or a memory (Mnih 2016)."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from engine.errors import ConfigError
from policies.networks.encoding import FlatEncoder
from policies.networks.images import A3CEncoder, is_image
from policies.networks.memory import LSTM
from policies.networks.models import ACTIVATIONS, ActorCritic, learned_log_std, with_log_std
from policies.settings import HIDDEN_SIZES, ActorCriticModelSettings, ModelSettings


def make_actor_critic(observation_space: Space, action_space: Space, settings: ActorCriticModelSettings) -> nn.Module:
    """The network that `policy.model` describes. With dense layers alone, actor and critic share none."""
    flat = settings.encoder == "flat" or (settings.encoder == "auto" and not is_image(observation_space))
    usual_sizes = HIDDEN_SIZES if flat else ()
    sizes = usual_sizes if settings.hidden_sizes is None else settings.hidden_sizes
    if not sizes and settings.activation != type(settings).model_fields["activation"].default:
        raise ConfigError(
            "policy.model.activation is that of the dense layers, and this network has none. "
            "Unset it, or set policy.model.hidden_sizes."
        )
    if flat and settings.memory == "none":
        dense = ModelSettings(hidden_sizes=sizes, activation=settings.activation)
        return ActorCritic(observation_space, action_space, dense, bonus=False)
    trunk = Trunk((FlatEncoder if flat else A3CEncoder)(observation_space), sizes, settings.activation)
    if settings.memory == "none":
        return SharedActorCritic(trunk, action_space)
    return RecurrentActorCritic(trunk, LSTM(trunk.size, settings.memory_size), action_space)


@torch.no_grad()
def normalized_head(inputs: int, outputs: int, norm: float) -> nn.Linear:
    """Normalised-column initialisation: each output's weights, a row in torch, are Gaussian and scaled to `norm`."""
    head = nn.Linear(inputs, outputs)
    head.weight.normal_()
    head.weight.mul_(norm / head.weight.norm(dim=1, keepdim=True))
    head.bias.zero_()
    return head


class Trunk(nn.Module):
    """An encoder, then dense layers."""

    def __init__(self, encoder: FlatEncoder | A3CEncoder, hidden_sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        sizes = [encoder.size, *hidden_sizes]
        self.encoder, self.size, self.activation = encoder, sizes[-1], ACTIVATIONS[activation]
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes))

    def forward(self, obs: Any) -> Tensor:
        features = self.encoder(obs)
        for layer in self.layers:
            features = self.activation(layer(features))
        return features


class Heads(nn.Module):
    """Features to the action distribution's inputs, and to a value."""

    def __init__(self, size: int, action_space: Space) -> None:
        super().__init__()
        self.actor = normalized_head(size, spaces.flatdim(action_space), norm=0.01)
        self.critic = normalized_head(size, 1, norm=1)
        self.log_std = learned_log_std(action_space)

    def forward(self, features: Tensor) -> Tensor:
        return with_log_std(self.actor(features), self.log_std)

    def value(self, features: Tensor) -> Tensor:
        return self.critic(features).squeeze(1)


class SharedActorCritic(nn.Module):
    def __init__(self, trunk: Trunk, action_space: Space) -> None:
        super().__init__()
        self.trunk, self.heads = trunk, Heads(trunk.size, action_space)

    def forward(self, obs: Any) -> Tensor:
        return self.heads(self.trunk(obs))

    def value(self, obs: Any) -> Tensor:
        return self.heads.value(self.trunk(obs))

    def forward_with_value(self, obs: Any) -> tuple[Tensor, Tensor]:
        features = self.trunk(obs)
        return self.heads(features), self.heads.value(features)


class RecurrentActorCritic(nn.Module):
    """`encode`, then `remember`, gives the features that `forward` and `value` read."""

    def __init__(self, trunk: Trunk, memory: LSTM, action_space: Space) -> None:
        super().__init__()
        self.trunk, self.memory, self.heads = trunk, memory, Heads(memory.size, action_space)

    def initial_state(self) -> dict[str, Tensor]:
        return self.memory.initial_state()

    def encode(self, obs: Any) -> Tensor:
        return self.memory.from_input(self.trunk(obs))

    def remember(self, encoded: Tensor, state: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        return self.memory(encoded, state)

    def forward(self, features: Tensor) -> Tensor:
        return self.heads(features)

    def value(self, features: Tensor) -> Tensor:
        return self.heads.value(features)
