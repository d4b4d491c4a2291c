"""Q-learning."""

import torch
import torch.nn.functional as F
from torch import Tensor

from policies.losses.shapes import check_rows

_LINEAR_SHARE = 1e-3  # the epsilon of value rescaling
_MAX_SHARE = 0.9  # the eta of a sequence's priority


def td_error(value: Tensor, reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """`discount` is gamma ** n, or 0 after termination (not after a time limit). The target carries no gradient."""
    check_rows(value=value, reward=reward, discount=discount, next_value=next_value)
    return (reward + discount * next_value).detach() - value


def huber(error: Tensor) -> Tensor:
    return F.huber_loss(error, torch.zeros_like(error), reduction="none")


def rescale(value: Tensor) -> Tensor:
    """h(x) = sign(x) * (sqrt(|x| + 1) - 1) + epsilon * x (Pohlen 2018), with no subtraction to lose a small x."""
    return value / ((value.abs() + 1).sqrt() + 1) + _LINEAR_SHARE * value


def unscale(value: Tensor) -> Tensor:
    """The inverse of `rescale`. The usual closed form subtracts nearly equal numbers, and in float32 is off by 1e-4."""
    # With s = sqrt(|x| + 1) - 1, |h| = epsilon * s ** 2 + slope * s, and |x| = s * (s + 2).
    slope = 1 + 2 * _LINEAR_SHARE
    root = 2 * value / (slope + (slope**2 + 4 * _LINEAR_SHARE * value.abs()).sqrt())
    return root * (root.abs() + 2)


def rescaled_td_error(value: Tensor, reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """`td_error` for a network that learns `rescale` of the return."""
    check_rows(value=value, reward=reward, discount=discount, next_value=next_value)
    return rescale(reward + discount * unscale(next_value)).detach() - value


def sequence_priority(error: Tensor, valid: Tensor) -> Tensor:
    """A mix of the largest and the mean error over each sequence's valid steps (Kapturowski 2019). [B, T] to [B]."""
    size = torch.where(valid, error.abs(), 0)
    return _MAX_SHARE * size.amax(1) + (1 - _MAX_SHARE) * size.sum(1) / valid.sum(1)
