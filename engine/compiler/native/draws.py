"""Random numbers. Torch draws them all, and a loop has those that depend on no value drawn before it starts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine.compiler.native.steps import Step, TorchCall, View

aten = torch.ops.aten
_BY_SIZE = {"rand", "randn", "randint", "normal"}
_BY_EXAMPLE = {
    "rand_like",
    "randn_like",
    "randint_like",
    "uniform_",
    "normal_",
    "random_",
    "exponential_",
    "bernoulli_",
}


def filled_by(step: Step) -> View | None:
    """The dense block that this step fills with independent draws, if that is all it does."""
    if not isinstance(step, TorchCall):
        return None
    name = step.operation.overloadpacket.__name__
    if name not in _BY_SIZE | _BY_EXAMPLE or len(step.reads) != (name in _BY_EXAMPLE):
        return None
    view = step.results[0] or step.reads[0]
    size = torch.Size(view.shape).numel()
    return (
        view if 1 + sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)) == size else None
    )


def drawn_at_once(step: TorchCall, view: View, times: int) -> Tensor:
    """What `step` would draw if it ran so many times, along a new first axis."""
    (args, kwargs), shape = step.arguments, [times, *view.shape]
    stand_ins = {"size": shape, "self": torch.empty(shape, dtype=view.dtype)}
    parameters = step.operation._schema.arguments
    return step.operation(
        *(stand_ins.get(each.name, arg) for each, arg in zip(parameters, args, strict=False)), **kwargs
    )


def _normal(mean: Tensor | float, deviation: Tensor | float = 1.0) -> Tensor:
    like = torch.broadcast_tensors(*(each for each in (mean, deviation) if isinstance(each, Tensor)))[0]
    torch._assert_async(torch.as_tensor(deviation >= 0).all())
    return like.new_empty(like.shape).normal_() * deviation + mean


def _bernoulli(chance: Tensor) -> Any:
    if chance.dtype is not torch.float32 or not chance.is_contiguous():
        return NotImplemented
    torch._assert_async(((chance >= 0) & (chance <= 1)).all())
    return (torch.rand_like(chance) < chance).float()


def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Any:
    if count != 1:
        return NotImplemented
    is_valid = ((weights >= 0) & weights.isfinite()).all() & (weights.sum(-1) > 0).all()
    torch._assert_async(is_valid)
    return (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)


# Draws that depend on values, from plain ones. Torch makes them in these ways too, so the numbers are the same.
FROM_PLAIN_DRAWS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor], _normal),
    aten.bernoulli.default: _bernoulli,
    aten.multinomial.default: _multinomial,
}
