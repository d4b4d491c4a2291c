"""What an actor-critic model says about a batch's rows, with or without a memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.data.batch import as_array
from engine.data.columns import Columns, map_columns
from engine.errors import TreadleError
from policies.core.built import BuiltPolicy
from policies.networks.distributions import ActionDistribution
from policies.networks.unroll import unroll


class Prediction(NamedTuple):
    distribution: ActionDistribution
    value: Tensor
    next_value: Callable[[], Tensor]  # at `next_obs`, with no gradient; a function, since not every loss needs it
    features: Any  # what the heads read, for one that the model has beside these


def head_inputs(policy: BuiltPolicy, batch: Columns, model: Any) -> tuple[Any, Any]:
    """What `forward` and `value` read for each row's `obs` and `next_obs`. Without a memory, just those."""
    return unroll(model, batch) if policy.recurrent else (batch.obs, batch.next_obs)


def values_along(value_of: Callable[[Any], Tensor], now: Any, then: Any, continues: np.ndarray) -> tuple[Any, Any]:
    """Each row's value and its next one, as arrays. Where a row `continues`, that is the following row's own."""
    ends = np.flatnonzero(~continues)
    values = as_array(value_of(map_columns(lambda rows, nexts: torch.cat([rows, nexts[ends]]), now, then)))
    if values.ndim != 1:
        raise TreadleError(f"The model's value should return [batch], not {list(values.shape)}. Squeeze its last axis.")
    following = np.arange(1, len(continues) + 1)
    following[ends] = len(continues) + np.arange(len(ends))
    return values[: len(continues)], values[following]


def predict_rows(policy: BuiltPolicy, batch: Columns, model: Any = None) -> Prediction:
    """Run the policy's model, or another such as its target, on every row. A recurrent one is unrolled."""
    model = policy.model if model is None else model
    now, then = head_inputs(policy, batch, model)
    shares_work = hasattr(model, "forward_with_value")
    outputs, value = model.forward_with_value(now) if shares_work else (model(now), model.value(now))

    def next_value() -> Tensor:
        with torch.no_grad():
            return model.value(then)

    return Prediction(policy.distribution(batch.obs, outputs), value, next_value, now)
