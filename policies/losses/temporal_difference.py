"""Q-learning."""

import torch
import torch.nn.functional as F
from torch import Tensor

from policies.losses.shapes import check_rows


def td_error(value: Tensor, reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """`discount` is gamma ** n, or 0 after termination (not after a time limit). The target carries no gradient."""
    check_rows(value=value, reward=reward, discount=discount, next_value=next_value)
    return (reward + discount * next_value).detach() - value


def huber(error: Tensor) -> Tensor:
    return F.huber_loss(error, torch.zeros_like(error), reduction="none")
