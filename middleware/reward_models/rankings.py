"""An ensemble of rewards that learns which of two segments is the better (Bradley and Terry 1952)."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.data.columns import Columns, select
from engine.data.transfers import to_device
from middleware.reward_models.inputs import InputNetwork, Inputs


def ranking_loss(rewards: Tensor, real: Tensor, preference: Tensor, penalty: float) -> Tensor:
    """The cross-entropy of the chance that the second segment is preferred, which is a sigmoid of its lead.

    `rewards` and `real`, which is false for padding, are [2, pairs, steps]. Each pair's `preference` is 1 for the
    second segment, 0 for the first, and a half for a tie.
    """
    first, second = (rewards * real).sum(2)
    lead = second - first
    size = (rewards.square() * real).sum() / real.sum()
    return (F.softplus(-lead) + (1 - preference) * lead).mean() + penalty * size


def make_ensemble(
    inputs: Inputs, hidden_sizes: Sequence[int], size: int, network: type[InputNetwork] = InputNetwork
) -> dict[str, nn.Module]:
    return {str(index): network(inputs, [*hidden_sizes, 1]) for index in range(size)}


def ensemble_rewards(networks: nn.ModuleDict, features: Columns) -> Tensor:
    """[rows, networks]."""
    return torch.cat([network(features) for network in networks.values()], dim=1)


def ensemble_losses(networks: nn.ModuleDict, batches: Columns, penalty: float) -> Tensor:
    """Of each network, on the `pairs_of` that has its name."""
    losses = []
    for name, network in networks.items():
        pairs = batches[name]
        rewards = network(pairs.features).reshape(pairs.real.shape)
        losses.append(ranking_loss(rewards, pairs.real, pairs.preference, penalty))
    return torch.stack(losses)


def pairs_of(features: Columns, starts: np.ndarray, lengths: np.ndarray, preference: np.ndarray, steps: int) -> Columns:
    """Segments of these rows, padded to `steps`. `starts` and `lengths` are [2, pairs]."""
    real = np.arange(steps) < lengths[..., None]
    rows = to_device((starts[..., None] + np.arange(steps) * real).ravel(), features.vector.device)
    return Columns(features=select(features, rows), real=real, preference=preference.astype(np.float32))
