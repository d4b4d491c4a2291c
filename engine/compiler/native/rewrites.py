"""Common calls that read a tensor's value into Python, written so that they can be recorded.

Each returns NotImplemented for a case that needs no rewriting.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# These of torch's functions ask a tensor's truth only to raise an error, so the answer can be asserted instead.
_VALIDATORS = {
    ("torch.distributions.distribution", "__init__"),
    ("torch.distributions.distribution", "_validate_sample"),
    ("torch.distributions.uniform", "__init__"),
    ("torch.nn.functional", "gaussian_nll_loss"),
}


def is_validator(frame: FrameType) -> bool:
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) in _VALIDATORS


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Any:
    if num_classes < 0 or tensor.dtype is not torch.int64:
        return NotImplemented
    classes = torch.arange(num_classes)
    return (classes.index_select(0, tensor.reshape(-1)).view(*tensor.shape, 1) == classes).long()  # checks the range


def _with_tensor_bounds(clamp: Callable[..., Tensor]) -> Callable[..., Any]:
    def rewritten(input: Tensor, min: Any = None, max: Any = None) -> Any:
        if min is None or max is None or isinstance(min, Tensor) == isinstance(max, Tensor):
            return NotImplemented
        dtype = torch.result_type(input, max if isinstance(min, Tensor) else min)
        return clamp(input, *(torch.as_tensor(bound, dtype=dtype).detach() for bound in (min, max)))

    return rewritten


def _huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: Any = 1.0, weight: Any = None) -> Any:
    if not isinstance(delta, Tensor) or weight is not None or reduction not in ("none", "mean", "sum"):
        return NotImplemented
    delta, error = delta.detach(), (input - target).abs()
    losses = torch.where(error < delta, 0.5 * error.square(), delta * (error - 0.5 * delta))
    return losses if reduction == "none" else getattr(losses, reduction)()


REWRITES: dict[Callable[..., Any], Callable[..., Any]] = {
    F.one_hot: _one_hot,
    F.huber_loss: _huber_loss,
    **{
        clamp: _with_tensor_bounds(clamp)
        for clamp in (torch.clamp, torch.clip, Tensor.clamp, Tensor.clip, Tensor.clamp_, Tensor.clip_)
    },
}
