"""What an actor-critic model says about a batch's rows, with or without a memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.data.columns import Columns, map_columns
from policies.core.built import BuiltPolicy
from policies.core.model_choice import layers_with_modes
from policies.networks.distributions import ActionDistribution
from policies.networks.layout import at_next_obs
from policies.networks.unroll import unroll


class Prediction(NamedTuple):
    distribution: ActionDistribution
    value: Tensor
    next_value: Callable[[], Tensor]  # at `next_obs`, with no gradient; a function, since not every loss needs it
    features: Any  # what the heads read, for one that the model has beside these


def head_inputs(policy: BuiltPolicy, batch: Columns, model: Any) -> tuple[Any, Callable[[], Any]]:
    """What `forward` and `value` read for each row's `obs`, and a function for its `next_obs`."""
    return unroll(model, batch) if policy.recurrent else (batch.obs, lambda: batch.next_obs)


def predict_rows(policy: BuiltPolicy, batch: Columns, model: Any = None) -> Prediction:
    """Run the policy's model, or another such as its target, on every row. A recurrent one is unrolled."""
    model = policy.model if model is None else model
    now, then = head_inputs(policy, batch, model)
    shares_work = hasattr(model, "forward_with_value")
    outputs, value = model.forward_with_value(now) if shares_work else (model(now), model.value(now))

    def next_value() -> Tensor:
        with torch.no_grad():
            return model.value(then())

    return Prediction(policy.distribution(batch.obs, outputs), value, next_value, now)


@torch.no_grad()
def next_values_in_order(policy: BuiltPolicy, batch: Columns, predicted: Prediction) -> Tensor:
    """`next_value()` for rows in time order, where most are the following row's `value`."""
    if policy.recurrent or layers_with_modes(policy):  # with those, a row's value depends on the pass that it is in
        return predicted.next_value()
    return at_next_obs(batch, predicted.value, lambda pick: policy.model.value(map_columns(pick, batch.next_obs)))
