"""How well a critic fits its targets."""

import torch
from torch import Tensor


def explained_variance(value: Tensor, target: Tensor, if_constant: float = 0) -> Tensor:
    """1 for a perfect fit, 0 for one no better than a constant. Targets that do not vary give `if_constant`."""
    spread = target.var(correction=0)
    return torch.where(spread > 0, 1 - (target - value).var(correction=0) / spread, if_constant)
