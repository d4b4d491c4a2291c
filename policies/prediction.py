"""What an actor-critic model says about a batch's rows, with or without a memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.data.columns import Columns
from policies.networks.distributions import ActionDistribution
from policies.networks.unroll import unroll


class Prediction(NamedTuple):
    distribution: ActionDistribution
    value: Tensor
    next_value: Callable[[], Tensor]  # at `next_obs`, with no gradient; a function, since not every loss needs it


def predict_rows(policy: Any, batch: Columns, model: Any = None) -> Prediction:
    """Run the policy's model, or another such as its target, on every row. A recurrent one is unrolled."""
    model = policy.model if model is None else model
    now, then = unroll(model, batch) if policy.recurrent else (batch.obs, batch.next_obs)
    shares_work = hasattr(model, "forward_with_value")
    outputs, value = model.forward_with_value(now) if shares_work else (model(now), model.value(now))

    def next_value() -> Tensor:
        with torch.no_grad():
            return model.value(then)

    return Prediction(policy.distribution_class(outputs, policy.action_space), value, next_value)
