"""Dense layers whose weights have learned, factorised noise (Fortunato 2018).

The noise is drawn beforehand and passed in, so that the layers can be traced. With none, they use their means.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from policies.networks.layers import CRITIC_GAIN, activations_for, make_orthogonal
from policies.networks.settings import ModelSettings


def draw_factors(rng: np.random.Generator, rows: int, size: int) -> np.ndarray:
    """[rows, size] draws of f(x) = sign(x) * sqrt(|x|), for a standard normal x."""
    normal = rng.standard_normal((rows, size), np.float32)
    return np.copysign(np.sqrt(np.abs(normal)), normal)


class NoisyLinear(nn.Linear):
    """Its weight is `weight + weight_sigma * outer(out_factors, in_factors)`, and its bias likewise."""

    def __init__(self, inputs: int, outputs: int, scale: float) -> None:
        super().__init__(inputs, outputs)
        sigma = scale / math.sqrt(inputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma))

    def forward(self, features: Tensor, factors: Tensor | None = None) -> Tensor:
        """`factors` are the inputs' and then the outputs': one row for the whole batch, or one for each of its rows."""
        mean = super().forward(features)
        if factors is None:
            return mean
        in_factors, out_factors = factors[:, : self.in_features], factors[:, self.in_features :]
        return mean + out_factors * F.linear(features * in_factors, self.weight_sigma, self.bias_sigma)


class NoisyMLP(nn.Module):
    def __init__(self, sizes: Sequence[int], settings: ModelSettings, scale: float) -> None:
        super().__init__()
        layers = [NoisyLinear(inputs, outputs, scale) for inputs, outputs in pairwise(sizes)]
        if settings.built_in.init == "orthogonal":
            make_orthogonal(layers, CRITIC_GAIN)
        self.layers = nn.ModuleList(layers)
        self.activations = activations_for(sizes[1:-1], settings.activation, settings.built_in.norm)
        self._bounds = np.cumsum([0, *map(sum, pairwise(sizes))]).tolist()  # of each layer's factors
        self.noise_size: int = self._bounds[-1]

    def forward(self, features: Tensor, noise: Tensor | None = None) -> Tensor:
        activations = iter(self.activations)
        for layer, (start, end) in zip(self.layers, pairwise(self._bounds), strict=True):
            factors = None if noise is None else noise[:, start:end]
            features = layer(next(activations)(features) if start else features, factors)
        return features
