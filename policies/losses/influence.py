"""Social influence (Jaques 2019)."""

import math

import torch
from torch import Tensor

from policies.networks.distributions import categorical_kl


def influence(predicted: Tensor, own_log_probs: Tensor, taken: Tensor, divergence: str = "kl") -> Tensor:
    """How far the action taken moves another agent from what it would do on average. The result is [B].

    Args:
        predicted: [B, own actions, its actions], the log-probabilities of its next action after each of one's own.
        own_log_probs: [B, own actions], of the policy that acted.
        taken: [B], counting from 0.
    """
    if predicted.ndim != 3 or predicted.shape[:2] != own_log_probs.shape or taken.shape != predicted.shape[:1]:
        shapes = [tuple(each.shape) for each in (predicted, own_log_probs, taken)]
        raise ValueError(f"predicted, own_log_probs and taken must be [B, A, N], [B, A] and [B]; got {shapes}")
    given = predicted[torch.arange(len(taken)), taken]
    marginal = (predicted + own_log_probs.unsqueeze(2)).logsumexp(1)
    if divergence == "kl":
        return categorical_kl(given, marginal)
    middle = torch.logaddexp(given, marginal) - math.log(2)
    return (categorical_kl(given, middle) + categorical_kl(marginal, middle)) / 2
