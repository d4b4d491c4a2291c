"""Policy-gradient and value losses."""

import torch
from torch import Tensor

from policies.losses.shapes import check_rows


def reinforce(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """Williams 1992."""
    check_rows(log_prob=log_prob, advantage=advantage)
    return -log_prob * advantage.detach()


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip_range: Tensor | None) -> Tensor:
    """Schulman 2017. `ratio` is the action's probability now over its probability when it was taken."""
    check_rows(ratio=ratio, advantage=advantage)
    advantage = advantage.detach()
    if clip_range is None:
        return -ratio * advantage
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_range, 1 + clip_range) * advantage)


def squared_error(value: Tensor, target: Tensor) -> Tensor:
    check_rows(value=value, target=target)
    return (value - target.detach()).square()


def clipped_value_loss(value: Tensor, target: Tensor, old_value: Tensor, clip: Tensor | None) -> Tensor:
    """Squared error. With a `clip`, nothing is gained by moving further than that from `old_value`."""
    check_rows(value=value, target=target, old_value=old_value)
    error = squared_error(value, target)
    if clip is None:
        return error
    return torch.maximum(error, squared_error(old_value + (value - old_value).clamp(-clip, clip), target))


def target_ratio(log_prob: Tensor, behaviour_log_prob: Tensor, target_log_prob: Tensor, cap: Tensor) -> Tensor:
    """Luo 2020: min(behaviour / target, cap) * current / behaviour, which is current / target below the cap."""
    check_rows(log_prob=log_prob, behaviour_log_prob=behaviour_log_prob, target_log_prob=target_log_prob)
    return (log_prob - torch.maximum(target_log_prob, behaviour_log_prob - cap.log()).detach()).exp()


def standardize(advantage: Tensor) -> Tensor:
    """A single row has no spread, and is left as it is."""
    return advantage if len(advantage) < 2 else (advantage - advantage.mean()) / (advantage.std() + 1e-8)
