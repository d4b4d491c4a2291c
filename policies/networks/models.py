"""The built-in networks."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from engine.envs.masks import has_mask
from policies.core.settings import ModelSettings
from policies.networks.distributions import or_all
from policies.networks.encoders import encoder_and_sizes
from policies.networks.masks import mask_of
from policies.networks.noisy import NoisyMLP
from policies.networks.outputs import ActionOutputs

ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu}


class MLP(nn.Module):
    """With an `output_gain` the weights start orthogonal, the last layer's at that gain, and the biases at zero."""

    def __init__(self, sizes: Sequence[int], activation: str, output_gain: float | None = None) -> None:
        super().__init__()
        layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
        if output_gain is not None:
            for layer in layers:
                nn.init.orthogonal_(layer.weight, output_gain if layer is layers[-1] else math.sqrt(2))
                nn.init.zeros_(layer.bias)
        self.layers = nn.ModuleList(layers)
        self.activation = ACTIVATIONS[activation]

    def forward(self, features: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            features = self.activation(layer(features))
        return last(features)


class PolicyNetwork(nn.Module):
    """Observations to the inputs of an action distribution."""

    def __init__(self, observation_space: Space, action_space: Space, settings: ModelSettings) -> None:
        super().__init__()
        self.encoder, hidden_sizes = encoder_and_sizes(observation_space, settings)
        self.sizes, outputs = [self.encoder.size, *hidden_sizes], ActionOutputs(action_space)
        self.actor = MLP([*self.sizes, outputs.size], settings.activation, output_gain=0.01)
        self.outputs = outputs

    def forward(self, obs: Any) -> Tensor:
        return self.outputs(self.actor(self.encoder(obs)))


class ActorCritic(PolicyNetwork):
    """Adds a separate value network, and if asked a second one for a reward model's bonus."""

    def __init__(self, observation_space: Space, action_space: Space, settings: ModelSettings, bonus: bool) -> None:
        super().__init__(observation_space, action_space, settings)
        self.critic = MLP([*self.sizes, 1], settings.activation, output_gain=1)
        if bonus:
            self.bonus_critic = MLP([*self.sizes, 1], settings.activation, output_gain=1)

    def value(self, obs: Any) -> Tensor:
        return self.critic(self.encoder(obs)).squeeze(1)

    def bonus_value(self, obs: Any) -> Tensor:
        return self.bonus_critic(self.encoder(obs)).squeeze(1)


class QNetwork(nn.Module):
    """Observations to a Q-value for each action, or with `atoms` to that many numbers for each.

    With a `noise_scale` the dense layers are noisy, and `forward` takes `noise_size` factors, or none for the means.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        settings: ModelSettings,
        dueling: bool,
        noise_scale: float | None = None,
        atoms: int = 1,
    ) -> None:
        super().__init__()
        self.encoder, hidden_sizes = encoder_and_sizes(observation_space, settings)
        self.dueling, self.masked, self.atoms = dueling, has_mask(observation_space), atoms
        sizes = [self.encoder.size, *hidden_sizes, (spaces.flatdim(action_space) + dueling) * atoms]
        self.body: MLP | NoisyMLP
        if noise_scale is None:
            self.body = MLP(sizes, settings.activation)
        else:
            self.body = NoisyMLP(sizes, ACTIVATIONS[settings.activation], noise_scale)
            self.noise_size = self.body.noise_size

    def forward(self, obs: Any, noise: Tensor | None = None) -> Tensor:
        features = self.encoder(obs)
        outputs = self.body(features) if noise is None else self.body(features, noise)
        if self.atoms > 1:
            outputs = outputs.view(outputs.shape[0], -1, self.atoms)
        if not self.dueling:
            return outputs
        return dueling_sum(outputs, or_all(mask_of(obs)) if self.masked else None)


def dueling_sum(outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
    """A state's value and the actions' advantages, [B, 1 + actions, ...], to Q-values (Wang 2016)."""
    value, advantage = outputs[:, :1], outputs[:, 1:]
    if allowed is None:
        return value + advantage - advantage.mean(1, keepdim=True)
    # Nothing trains the other advantages, so they stay out of the mean.
    counted = (allowed if outputs.ndim == 2 else allowed.unsqueeze(2)).float()
    return value + advantage - (advantage * counted).sum(1, keepdim=True) / counted.sum(1, keepdim=True)
