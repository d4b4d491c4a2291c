"""Generalised state-dependent exploration (Raffin 2021), for SAC and PPO.

The noise is the actor's last features times a random matrix, which is kept for several steps. At any one step that is
a Gaussian whose variance depends on the features, so the losses stay as they are, and only acting changes.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine import Columns, ConfigError
from policies import (
    MLP,
    ActorAndCritics,
    BuiltPolicy,
    PPOGSDESettings,
    PPOPolicy,
    SACGSDESettings,
    SACPolicy,
    SquashedGaussian,
    make_value_network,
    reads_settings,
    refuse_unused,
    scale_actions,
)

GSDE = BuiltPolicy[SACGSDESettings | PPOGSDESettings]
MATRICES = 2**16
LAYER_KEYS = ("encoder", "hidden_sizes", "critic_hidden_sizes", "activation", "norm", "initial_std")


class NoisyActor(MLP):
    """Dense layers to the means, and then the log deviations that the noise has at these features.

    A matrix is a window of one fixed table of normal draws (Salimans 2017). So each environment's state, which is
    recorded at every step, holds a place in the table and not a whole matrix.
    """

    table: Tensor

    def __init__(self, sizes: Sequence[int], policy: GSDE, learns_features: bool, mean_limit: float = math.inf) -> None:
        settings = policy.cfg.model
        super().__init__(sizes, settings.activation, norm=settings.norm)
        self.learns_features, self.mean_limit = learns_features, mean_limit
        self.log_std = nn.Parameter(torch.full(tuple(sizes[-2:]), math.log(settings.initial_std)))
        table = np.random.default_rng(0).standard_normal(MATRICES + self.log_std.numel(), np.float32)
        self.register_buffer("table", torch.from_numpy(table), persistent=False)

    def forward(self, encoded: Tensor) -> Tensor:
        features = self.features(encoded)
        mean = self.layers[-1](features).clamp(-self.mean_limit, self.mean_limit)
        return torch.cat([mean, self.variance(features if self.learns_features else features.detach()).log() / 2], 1)

    def features(self, encoded: Tensor) -> Tensor:
        for layer, activate in zip(self.layers, self.activations, strict=False):
            encoded = activate(layer(encoded))
        return encoded

    def variance(self, features: Tensor) -> Tensor:
        return features.square() @ (2 * self.log_std).exp() + 1e-6

    def standard_noise(self, encoded: Tensor, place: Tensor) -> Tensor:
        """The noise of each row's matrix, in deviations."""
        features, window = self.features(encoded), torch.arange(self.log_std.numel(), device=place.device)
        matrices = self.table[place.long()[:, None] + window].view(-1, *self.log_std.shape) * self.log_std.exp()
        return (features[:, :, None] * matrices).sum(1) * self.variance(features).rsqrt()


def held_noise(policy: GSDE, step: Columns, normal: Tensor) -> tuple[Tensor, Tensor]:
    """What takes the place of these fresh draws, and the next state: the matrix's place, and its steps to go."""
    place, left = step.state.unbind(1)
    fresh = (normal[:, 0].abs() * 2**20).floor() % MATRICES  # a draw's low digits are uniform
    place, left = torch.where(left > 0, place, fresh), torch.where(left > 0, left, policy.cfg.noise_period)
    actor = policy.model.actor
    return actor.body.standard_noise(actor.encoder(step.obs), place), torch.stack([place, left - 1], dim=1)


def initial_state(policy: GSDE) -> np.ndarray:
    if not isinstance(getattr(getattr(policy.model, "actor", None), "body", None), NoisyActor):
        raise ConfigError(
            f"{type(policy).__name__} makes its noise from its own last layer, so it cannot take your network. "
            "Give it yours as policy.model.encoder."
        )
    return np.zeros(2, np.float32)


def acting_as(parent: Any, policy: GSDE, step: Columns) -> dict[str, Any]:
    """The parent's `action_sampler_fn`, with the held noise. SAC's draws have a part `normal`, and PPO's are that."""
    state, plain = step.get("state"), Columns({name: column for name, column in step.items() if name != "state"})
    if step.explore:
        has_parts = isinstance(step.noise, dict)
        normal, state = held_noise(policy, step, step.noise["normal"] if has_parts else step.noise)
        plain["noise"] = {**step.noise, "normal": normal} if has_parts else normal
    return {**parent.hooks.action_sampler_fn(policy, plain), **({} if state is None else {"state": state})}


@reads_settings(*(f"model.{key}" for key in LAYER_KEYS))
def sac_model(policy: BuiltPolicy[SACGSDESettings]) -> tuple[nn.Module, type[SquashedGaussian]]:
    """The limit on the mean keeps the noise from being lost where the tanh is flat."""
    refuse_unused(policy, ["explore.correlation"], "holds its noise for policy.noise_period steps")
    cfg, body = policy.cfg, partial(NoisyActor, policy=policy, learns_features=True, mean_limit=2)
    spaces, size = (policy.input_space, policy.action_space), policy.action_scale.size
    return ActorAndCritics(*spaces, cfg.model, size, cfg.critic_count, actor_body=body), SquashedGaussian


class PPONetworks(ActorAndCritics):
    """The actor works in [-1, 1], and PPO's Gaussian on the environment's scale."""

    centre: Tensor
    radius: Tensor

    def __init__(self, policy: BuiltPolicy[PPOGSDESettings]) -> None:
        body, scale = partial(NoisyActor, policy=policy, learns_features=False), policy.action_scale
        super().__init__(policy.input_space, policy.action_space, policy.cfg.model, scale.size, 0, actor_body=body)
        self.value = make_value_network(policy.input_space, policy.cfg.model, policy.action_space)
        self.register_buffer("centre", scale.centre.clone(), persistent=False)
        self.register_buffer("radius", scale.radius.clone(), persistent=False)

    def forward(self, obs: Any) -> Tensor:
        mean, log_std = self.actor(obs).chunk(2, dim=1)
        return torch.cat([self.centre + self.radius * mean, log_std + self.radius.log()], dim=1)


@reads_settings(*(f"model.{key}" for key in LAYER_KEYS))
def ppo_model(policy: BuiltPolicy[PPOGSDESettings]) -> nn.Module:
    refuse_unused(policy, ["bonus_head"], "has one critic")
    return PPONetworks(policy)


SACGSDEPolicy = SACPolicy.with_updates(
    "SACGSDEPolicy",
    settings=SACGSDESettings,
    validate_spaces=scale_actions,
    make_model=sac_model,
    initial_state_fn=initial_state,
    action_sampler_fn=partial(acting_as, SACPolicy),
    compile=True,
)
PPOGSDEPolicy = PPOPolicy.with_updates(
    "PPOGSDEPolicy",
    settings=PPOGSDESettings,
    validate_spaces=scale_actions,
    make_model=ppo_model,
    initial_state_fn=initial_state,
    action_sampler_fn=partial(acting_as, PPOPolicy),
    compile=True,
)
