"""The built-in networks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from gymnasium import Space, spaces
from torch import Tensor, nn

from engine.envs.masks import has_mask
from policies.networks.distributions import or_all
from policies.networks.encoders import encoder_and_sizes
from policies.networks.flattening import Encoder
from policies.networks.layers import ACTOR_GAIN, CRITIC_GAIN, activations_for, make_orthogonal
from policies.networks.masks import mask_of
from policies.networks.noisy import NoisyMLP
from policies.networks.outputs import ActionOutputs
from policies.networks.settings import Init, ModelSettings, Norm, ValueModelSettings


class MLP(nn.Module):
    """Dense layers from `sizes[0]` to `sizes[-1]` features. Dropout, norm and activation follow all but the last.

    With an `output_gain` the weights start orthogonal, the last layer's at that gain, and the biases at zero.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str = "relu",
        output_gain: float | None = None,
        norm: Norm = "none",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
        if output_gain is not None:
            make_orthogonal(layers, output_gain)
        self.layers = nn.ModuleList(layers)
        self.activations = activations_for(sizes[1:-1], activation, norm, dropout)

    def forward(self, features: Tensor) -> Tensor:
        layers = iter(self.layers)
        for activate in self.activations:
            features = activate(next(layers)(features))
        return next(layers)(features)


def make_mlp(sizes: Sequence[int], settings: ModelSettings, gain: float, auto: Init = "orthogonal") -> MLP:
    """As `policy.model` describes it. `auto` is what that `init` means here, and `gain` is an orthogonal output's."""
    init = auto if settings.built_in.init == "auto" else settings.built_in.init
    return MLP(sizes, settings.activation, gain if init == "orthogonal" else None, settings.built_in.norm)


class PolicyNetwork(nn.Module):
    """Observations to the inputs of an action distribution."""

    def __init__(
        self, encoder: Encoder, hidden_sizes: Sequence[int], action_space: Space, settings: ModelSettings
    ) -> None:
        super().__init__()
        self.encoder, outputs = encoder, ActionOutputs(action_space)
        self.actor = make_mlp([encoder.size, *hidden_sizes, outputs.size], settings, ACTOR_GAIN)
        self.outputs = outputs

    def forward(self, obs: Any) -> Tensor:
        return self.outputs(self.actor(self.encoder(obs)))


class ActorCritic(PolicyNetwork):
    """Adds a value network with dense layers of its own, and if asked a second one for a reward model's bonus."""

    def __init__(
        self,
        encoder: Encoder,
        hidden_sizes: Sequence[int],
        action_space: Space,
        settings: ValueModelSettings,
        bonus: bool,
    ) -> None:
        super().__init__(encoder, hidden_sizes, action_space, settings)
        sizes = [encoder.size, *settings.critic_sizes(hidden_sizes), 1]
        self.critic = make_mlp(sizes, settings, CRITIC_GAIN)
        if bonus:
            self.bonus_critic = make_mlp(sizes, settings, CRITIC_GAIN)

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
        self.encoder, hidden_sizes = encoder_and_sizes(observation_space, settings, action_space)
        self.dueling, self.masked, self.atoms = dueling, has_mask(observation_space), atoms
        sizes = [self.encoder.size, *hidden_sizes, (spaces.flatdim(action_space) + dueling) * atoms]
        self.body: MLP | NoisyMLP
        if noise_scale is None:
            self.body = make_mlp(sizes, settings, CRITIC_GAIN, auto="uniform")
        else:
            self.body = NoisyMLP(sizes, settings, noise_scale)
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
