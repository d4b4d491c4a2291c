"""Q-learning on distributions of the return (Bellemare 2017)."""

from torch import Tensor

from policies.losses.shapes import check_rows


def projected_target(probabilities: Tensor, support: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
    """Move each atom to `reward + discount * atom`, within the support, and share its mass between its neighbours.

    `probabilities` and the result are [B, atoms], and `support` is evenly spaced. The result carries no gradient.
    """
    check_rows(probabilities=probabilities[:, 0], reward=reward, discount=discount)
    moved = (reward[:, None] + discount[:, None] * support).clamp(support[0], support[-1])
    spacing = (support[-1] - support[0]) / (len(support) - 1)
    # A triangle around each atom. Unlike floor and ceiling, it keeps a mass that lands exactly on one.
    shares = (1 - (moved[:, :, None] - support).abs() / spacing).clamp(min=0)
    return (probabilities[:, :, None] * shares).sum(1).detach()


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return -(target * logits.log_softmax(1)).sum(1)
