"""Actor-critic networks whose two heads read one trunk: those with convolutions or a memory (Mnih 2016)."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from policies.core.settings import MemoryModelSettings
from policies.networks.encoders import encoder_and_sizes, has_convolutions
from policies.networks.models import ACTIVATIONS, ActorCritic
from policies.networks.outputs import ActionOutputs
from policies.networks.recurrent import CELLS, GRU, LSTM


def make_actor_critic(
    observation_space: Space, action_space: Space, settings: MemoryModelSettings, bonus: bool = False
) -> nn.Module:
    """The network that `policy.model` describes. With dense layers alone, actor and critic share none."""
    if settings.memory == "none" and not has_convolutions(observation_space, settings):
        return ActorCritic(observation_space, action_space, settings, bonus)
    trunk = Trunk(*encoder_and_sizes(observation_space, settings), settings.activation)
    if settings.memory == "none":
        return SharedActorCritic(trunk, Heads(trunk.size, action_space, bonus))
    memory = CELLS[settings.memory](trunk.size, settings.memory_size)
    return RecurrentActorCritic(trunk, memory, Heads(memory.size, action_space, bonus))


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

    def __init__(self, encoder: Any, hidden_sizes: Sequence[int], activation: str) -> None:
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
    """Features to the action distribution's inputs, to a value, and if asked to that of a reward model's bonus."""

    def __init__(self, size: int, action_space: Space, bonus: bool) -> None:
        super().__init__()
        self.outputs = ActionOutputs(action_space)
        self.actor = normalized_head(size, self.outputs.size, norm=0.01)
        self.critic = normalized_head(size, 1, norm=1)
        if bonus:
            self.bonus_critic = normalized_head(size, 1, norm=1)

    def forward(self, features: Tensor) -> Tensor:
        return self.outputs(self.actor(features))

    def value(self, features: Tensor) -> Tensor:
        return self.critic(features).squeeze(1)

    def bonus_value(self, features: Tensor) -> Tensor:
        return self.bonus_critic(features).squeeze(1)


class SharedActorCritic(nn.Module):
    def __init__(self, trunk: Trunk, heads: Heads) -> None:
        super().__init__()
        self.trunk, self.heads = trunk, heads

    def forward(self, obs: Any) -> Tensor:
        return self.heads(self.trunk(obs))

    def value(self, obs: Any) -> Tensor:
        return self.heads.value(self.trunk(obs))

    def bonus_value(self, obs: Any) -> Tensor:
        return self.heads.bonus_value(self.trunk(obs))

    def forward_with_value(self, obs: Any) -> tuple[Tensor, Tensor]:
        features = self.trunk(obs)
        return self.heads(features), self.heads.value(features)


class Recurrent(nn.Module):
    """`encode`, then `remember`, gives the features that a subclass's heads read."""

    def __init__(self, trunk: Trunk, memory: LSTM | GRU) -> None:
        super().__init__()
        self.trunk, self.memory = trunk, memory

    def initial_state(self) -> dict[str, Tensor]:
        return self.memory.initial_state()

    def encode(self, obs: Any) -> Tensor:
        return self.memory.from_input(self.trunk(obs))

    def remember(self, encoded: Tensor, state: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        return self.memory(encoded, state)


class RecurrentActorCritic(Recurrent):
    def __init__(self, trunk: Trunk, memory: LSTM | GRU, heads: Heads) -> None:
        super().__init__(trunk, memory)
        self.heads = heads

    def forward(self, features: Tensor) -> Tensor:
        return self.heads(features)

    def value(self, features: Tensor) -> Tensor:
        return self.heads.value(features)

    def bonus_value(self, features: Tensor) -> Tensor:
        return self.heads.bonus_value(features)
