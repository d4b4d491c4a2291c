"""Running code with other weights standing in for a model's own."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def with_weights(model: nn.Module, weights: Mapping[str, Tensor], function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, during which the model has these weights. Gradients flow to them."""
    renamed = {f"model.{name}": weight for name, weight in weights.items()}
    return torch.func.functional_call(_Using(model, function), renamed, args)


class _Using(nn.Module):
    """Lets `functional_call` swap the model's weights around a function that is not the model's `forward`."""

    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.forward = model, function
