"""From a network's last layer to the inputs of its action distribution."""

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from policies.networks.joint import factors_of

_WIDEST_RANGE = 1e6  # bounds further apart than this stand for "no limit"


class ActionOutputs(nn.Module):
    """Takes [B, size]. Logits pass through. For a Box, -1 and 1 become its bounds, and log deviations are added.

    The deviations are learned, start at half the range, and do not depend on the observation.
    """

    centre: Tensor
    radius: Tensor

    def __init__(self, action_space: Space) -> None:
        super().__init__()
        factors = factors_of(action_space)
        blocks = [
            (np.zeros(factor.outputs), np.ones(factor.outputs)) if factor.is_choice else centre_and_radius(factor.space)
            for factor in factors
        ]
        centre, radius = (torch.from_numpy(np.concatenate(each)).float() for each in zip(*blocks, strict=True))
        is_mean = torch.tensor([not factor.is_choice for factor in factors for _ in range(factor.outputs)])
        self.size = len(centre)
        self.rescales = bool(centre.any() or (radius != 1).any())
        self.register_buffer("centre", centre, persistent=False)
        self.register_buffer("radius", radius, persistent=False)
        self.log_std = nn.Parameter(radius[is_mean].log()) if is_mean.any() else None

    def forward(self, outputs: Tensor) -> Tensor:
        if self.log_std is None:
            return outputs
        if self.rescales:
            outputs = self.centre + self.radius * outputs
        return torch.cat([outputs, self.log_std.expand(outputs.shape[0], len(self.log_std))], dim=1)


def centre_and_radius(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Where a component has no range to speak of, its allowed value nearest 0, and 1."""
    ranged, low = has_range(box), box.low.ravel()
    radius = np.where(ranged, _half_range(box), 1)
    return np.where(ranged, low + radius, np.clip(0, low, box.high.ravel())), radius


def has_range(box: spaces.Box) -> np.ndarray:
    return (_half_range(box) > 0) & (_half_range(box) <= _WIDEST_RANGE / 2)


def _half_range(box: spaces.Box) -> np.ndarray:
    return box.high.ravel().astype(np.float64) / 2 - box.low.ravel().astype(np.float64) / 2
