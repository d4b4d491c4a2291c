"""Actor-critic networks whose two heads read one trunk: those with a learned encoder or a memory (Mnih 2016)."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from gymnasium import Space
from torch import Tensor, nn

from engine.errors import ConfigError
from policies.networks.encoders import encoder_and_sizes, has_convolutions, make_encoder
from policies.networks.flattening import Encoder
from policies.networks.layers import ACTOR_GAIN, CRITIC_GAIN, activations_for, make_head, make_orthogonal
from policies.networks.models import ActorCritic
from policies.networks.outputs import ActionOutputs
from policies.networks.recurrent import CELLS, GRU, LSTM
from policies.networks.settings import ActorCriticModelSettings, Init, ModelSettings


def make_actor_critic(
    observation_space: Space, action_space: Space, settings: ActorCriticModelSettings, bonus: bool = False
) -> nn.Module:
    """The network that `policy.model` describes.

    Actor and critic share the encoder, unless `share_encoder` is off. They share the dense layers too if a memory
    follows those, or if built-in convolutions come first and the critic has no sizes of its own.
    """
    encoder, sizes = encoder_and_sizes(observation_space, settings, action_space)
    if isinstance(settings, ActorCriticModelSettings) and not settings.built_in.share_encoder:
        if not list(encoder.parameters()):
            raise ConfigError("policy.model.share_encoder has no effect, since the encoder has no weights. Unset it.")
        critic_encoder = make_encoder(observation_space, settings, action_space)
        return SeparateActorCritic(encoder, critic_encoder, sizes, action_space, settings, bonus)
    if settings.memory != "none":
        trunk = Trunk(encoder, sizes, settings)
        memory = CELLS[settings.memory](trunk.size, settings.memory_size)
        return RecurrentActorCritic(trunk, memory, Heads(memory.size, action_space, settings.built_in.init, bonus))
    if has_convolutions(observation_space, settings) and settings.built_in.critic_hidden_sizes is None:
        trunk = Trunk(encoder, sizes, settings)
        return SharedActorCritic(trunk, Heads(trunk.size, action_space, settings.built_in.init, bonus))
    kind = SharedEncoderActorCritic if list(encoder.parameters()) else ActorCritic
    return kind(encoder, sizes, action_space, settings, bonus)


class SharedEncoderActorCritic(ActorCritic):
    def forward_with_value(self, obs: Any) -> tuple[Tensor, Tensor]:
        features = self.encoder(obs)
        return self.outputs(self.actor(features)), self.critic(features).squeeze(1)


class SeparateActorCritic(ActorCritic):
    def __init__(
        self,
        encoder: Encoder,
        critic_encoder: Encoder,
        hidden_sizes: Sequence[int],
        action_space: Space,
        settings: ActorCriticModelSettings,
        bonus: bool,
    ) -> None:
        super().__init__(encoder, hidden_sizes, action_space, settings, bonus)
        self.critic_encoder = critic_encoder

    def value(self, obs: Any) -> Tensor:
        return self.critic(self.critic_encoder(obs)).squeeze(1)

    def bonus_value(self, obs: Any) -> Tensor:
        return self.bonus_critic(self.critic_encoder(obs)).squeeze(1)


class Trunk(nn.Module):
    """An encoder, then dense layers."""

    def __init__(self, encoder: Encoder, hidden_sizes: Sequence[int], settings: ModelSettings) -> None:
        super().__init__()
        sizes = [encoder.size, *hidden_sizes]
        layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
        if settings.built_in.init == "orthogonal":
            make_orthogonal(layers)
        self.encoder, self.size, self.layers = encoder, sizes[-1], nn.ModuleList(layers)
        self.activations = activations_for(hidden_sizes, settings.activation, settings.built_in.norm)

    def forward(self, obs: Any) -> Tensor:
        features = self.encoder(obs)
        for layer, activate in zip(self.layers, self.activations, strict=True):
            features = activate(layer(features))
        return features


class Heads(nn.Module):
    """Features to the action distribution's inputs, to a value, and if asked to that of a reward model's bonus."""

    def __init__(self, size: int, action_space: Space, init: Init, bonus: bool) -> None:
        super().__init__()
        self.outputs = ActionOutputs(action_space)
        self.actor = make_head(size, self.outputs.size, ACTOR_GAIN, init)
        self.critic = make_head(size, 1, CRITIC_GAIN, init)
        if bonus:
            self.bonus_critic = make_head(size, 1, CRITIC_GAIN, init)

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
