"""Hybrid actions, a choice with continuous parameters, as points of one continuous space (Li 2022, HyAR)."""

from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from engine.envs.spaces import leaf_spaces
from policies.continuous.settings import VAESettings
from policies.core.hooks import Loss
from policies.networks.bounded import ActionScale, action_size
from policies.networks.flattening import FlatEncoder
from policies.networks.models import MLP

_LOG_STD_RANGE = (-6, 2)


def unit_normal_kl(mean: Tensor, log_std: Tensor) -> Tensor:
    """Each row's divergence from N(0, 1)."""
    return ((mean.square() + (2 * log_std).exp() - 1) / 2 - log_std).sum(1)


class HybridActions(nn.Module):
    """Between flat actions as batches hold them, and a choice from 0 with its parameters in [-1, 1]."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        leaves = [leaf for _, leaf in leaf_spaces(space)]
        index = next(index for index, leaf in enumerate(leaves) if isinstance(leaf, spaces.Discrete))
        self._place, choices = sum(map(action_size, leaves[:index])), leaves.pop(index)
        self.choices, self._start = int(choices.n), int(choices.start)
        self.scale = ActionScale(spaces.Tuple(leaves))
        self.size = len(self.scale.centre)

    def split(self, action: Tensor) -> tuple[Tensor, Tensor]:
        rest = torch.cat([action[:, : self._place], action[:, self._place + 1 :]], dim=1)
        return action[:, self._place].long() - self._start, self.scale.to_unit(rest)

    def join(self, choice: Tensor, parameters: Tensor) -> Tensor:
        rest, chosen = self.scale.to_env(parameters), (choice + self._start).float().unsqueeze(1)
        return torch.cat([rest[:, : self._place], chosen, rest[:, self._place :]], dim=1)


class ActionCodec(nn.Module):
    """A latent action is in [-1, 1]: a point near a choice's embedding, then a VAE's code for the parameters.

    The code's -1 and 1 are the ends of the range that `bound` last found, beyond which the decoder was not trained.
    """

    centre: Tensor
    radius: Tensor

    def __init__(self, observation_space: Space, action_space: Space, settings: VAESettings) -> None:
        super().__init__()
        self.settings, self.actions, self.features = (
            settings,
            HybridActions(action_space),
            FlatEncoder(observation_space),
        )
        self.table = nn.Parameter(torch.randn(self.actions.choices, settings.embedding_size))
        given, hidden, size = self.features.size + settings.embedding_size, settings.hidden_sizes, self.actions.size
        self.encoder = MLP([given + size, *hidden, 2 * settings.latent_size], "relu")
        self.decoder = MLP([given + settings.latent_size, *hidden, size + self.features.size], "relu")
        self.register_buffer("centre", torch.zeros(settings.latent_size))
        self.register_buffer("radius", torch.ones(settings.latent_size))

    def decode(self, obs: Any, latent: Tensor) -> tuple[Tensor, Tensor]:
        """The choice with the nearest embedding, and its parameters."""
        choice = self._nearest(latent)
        return choice, self._parameters_of(self._given(obs, choice), latent)

    def loss(self, obs: Any, action: Tensor, next_obs: Any, normal: Tensor) -> Loss:
        settings, (choice, parameters) = self.settings, self.actions.split(action)
        given = self._given(obs, choice)
        code, kl = self._encode(given, parameters, normal)
        decoded, change = self._decode(given, code)
        reconstruction = (decoded - parameters).square().sum(1).mean()
        dynamics = (change - (self.features(next_obs) - self.features(obs))).square().mean()
        # Errors in [-1, 1] are small beside a KL term, which with no floor would leave the code empty.
        priced = kl.mean().clamp(min=settings.free_nats * self.actions.size)
        loss = reconstruction + settings.kl_weight * priced + settings.dynamics_weight * dynamics
        return Loss(loss, {"reconstruction": reconstruction, "kl": kl.mean(), "dynamics": dynamics})

    @torch.no_grad()
    def bound(self, obs: Any, action: Tensor, normal: Tensor) -> None:
        """Confine the actor to the central share of these actions' codes."""
        choice, parameters = self.actions.split(action)
        code, _ = self._encode(self._given(obs, choice), parameters, normal)
        tail = (1 - self.settings.central_share) / 2
        low, high = code.quantile(code.new_tensor([tail, 1 - tail]), dim=0)
        self.centre.copy_((high + low) / 2)
        self.radius.copy_(((high - low) / 2).clamp(min=1e-6))

    @torch.no_grad()
    def refreshed(self, obs: Any, action: Tensor, latent: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
        """`latent` with each part encoded afresh that no longer decodes to `action`, and which rows had such a part."""
        choice, parameters = self.actions.split(action)
        given, size = self._given(obs, choice), self.settings.embedding_size
        other_choice = (self._nearest(latent) != choice).unsqueeze(1)
        drifted = (self._parameters_of(given, latent) - parameters).abs().amax(
            1, keepdim=True
        ) > self.settings.tolerance
        code = ((self._encode(given, parameters, normal)[0] - self.centre) / self.radius).clamp(-1, 1)
        parts = (
            torch.where(other_choice, given[:, -size:], latent[:, :size]),
            torch.where(drifted, code, latent[:, size:]),
        )
        return torch.cat(parts, dim=1), (other_choice | drifted).squeeze(1)

    def _nearest(self, latent: Tensor) -> Tensor:
        gaps = latent[:, : self.settings.embedding_size].unsqueeze(1) - self.table.tanh()
        return (-gaps.square().sum(2)).argmax(1)

    def _given(self, obs: Any, choice: Tensor) -> Tensor:
        """What the encoder and the decoder are conditioned on."""
        return torch.cat([self.features(obs), self.table.tanh().index_select(0, choice)], dim=1)

    def _encode(self, given: Tensor, parameters: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.encoder(torch.cat([given, parameters], dim=1)).chunk(2, dim=1)
        log_std = log_std.clamp(*_LOG_STD_RANGE)
        return mean + log_std.exp() * normal, unit_normal_kl(mean, log_std)

    def _decode(self, given: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
        """The parameters, and the change in the observation."""
        outputs = self.decoder(torch.cat([given, code], dim=1))
        return outputs[:, : self.actions.size], outputs[:, self.actions.size :]

    def _parameters_of(self, given: Tensor, latent: Tensor) -> Tensor:
        code = self.centre + self.radius * latent[:, self.settings.embedding_size :]
        return self._decode(given, code)[0].clamp(-1, 1)
