"""Self-imitation (Oh 2018): learn from past actions only where they did better than the critic expects."""

from torch import Tensor

from policies.losses.policy_gradient import reinforce
from policies.losses.shapes import check_rows


def self_imitation_loss(log_prob: Tensor, value: Tensor, returns: Tensor, value_weight: float) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its positive advantage. Any past return bounds the best value, so there is no ratio."""
    check_rows(value=value, returns=returns)
    advantage = (returns.detach() - value).relu()
    return reinforce(log_prob, advantage) + value_weight * advantage.square() / 2, advantage.detach()
