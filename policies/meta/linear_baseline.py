"""A baseline that needs no training: a least-squares fit to one batch's returns (Duan 2016)."""

import torch
from gymnasium import Space
from torch import Tensor

from engine.data.columns import Columns, leaves
from engine.data.returns import trace_ends
from engine.envs.spaces import leaf_spaces
from policies.networks.flattening import FlatEncoder
from policies.networks.images import is_image

_CLIP = 10.0
_RIDGE = 1e-5


def baseline_features(space: Space, rows: Columns) -> Tensor:
    """[rows, features] for whole episodes: the observation but for images, its squares, and a cubic in time."""
    numbers = torch.arange(len(rows.reward))
    time = numbers - torch.where(trace_ends(rows).cpu().roll(1), numbers, 0).cummax(0).values
    powers = (time / (time.max() + 1)).double().unsqueeze(1) ** torch.arange(4)
    parts = dict(leaves(rows.obs))
    seen = [FlatEncoder(leaf)(parts[path].cpu()) for path, leaf in leaf_spaces(space) if not is_image(leaf)]
    seen = [part.double().clamp(-_CLIP, _CLIP) for part in seen]
    return torch.cat([*seen, *(part.square() for part in seen), powers], dim=1)


def fitted(features: Tensor, returns: Tensor) -> Tensor:
    """The linear function of the features that is nearest to the returns."""
    gram = features.T @ features
    ridge = _RIDGE + 1e-12 * gram.diagonal().max()  # or rounding would lose it among many rows
    gram += ridge * torch.eye(len(gram), dtype=gram.dtype)
    return (features @ torch.linalg.solve(gram, features.T @ returns.double())).float()
