"""Operations that environments often use, as simpler ones. Each returns NotImplemented for a case that it leaves."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine.compiler.native.expansions import expansion_of

aten = torch.ops.aten
_MOST_TERMS = 512  # in a product for one copy. Beyond these, torch's own kernel repays the call
_MOST_MATRICES = 16  # `operations` multiplies up to so many one by one


def simpler(operation: Any, args: Any, kwargs: Any) -> Any:
    result = _SHORTHANDS[operation](*args, **kwargs) if operation in _SHORTHANDS else NotImplemented
    return expansion_of(operation)(*args, **kwargs) if result is NotImplemented else result


def _argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return (-x if x.is_floating_point() else ~x).argmax(dim, keepdim)  # negation overflows whole numbers


def _min(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return NotImplemented if x.dtype is torch.bool else (x.amin(dim, keepdim), x.argmin(dim, keepdim))


def _norm(x: Tensor, order: Any = 2, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dtype is not None or order not in (1, math.inf) or not x.numel():
        return NotImplemented
    return x.abs().sum(dims, keepdim) if order == 1 else x.abs().amax(dims or (), keepdim)


def _times_vector(x: Tensor, vector: Tensor) -> Any:
    if x.dtype != vector.dtype or x.shape[-1:] != vector.shape or len(vector) > _MOST_TERMS:
        return NotImplemented
    return (x * vector).sum(-1, dtype=x.dtype)


def _small_products(left: Tensor, right: Tensor) -> Any:
    fits = left.dtype == right.dtype and left.shape[::2] == right.shape[:2]
    if not fits or len(left) <= _MOST_MATRICES or left[0].numel() * right.shape[2] > _MOST_TERMS:
        return NotImplemented
    return (left[..., None] * right[:, None]).sum(2, dtype=left.dtype).contiguous()


def _distances(x: Tensor, y: Tensor, order: float = 2, mode: int | None = None) -> Any:
    if y.shape[-2] * y.shape[-1] > _MOST_TERMS:
        return NotImplemented
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, -1).contiguous()


def _roll(x: Tensor, shifts: list[int], dims: Any = ()) -> Any:
    if len(shifts) != len(dims) or not (x.ndim and x.numel()):
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        count = shift % x.shape[dim]
        x = torch.cat(x.split([x.shape[dim] - count, count], dim)[::-1], dim)
    return x


def _count_nonzero(x: Tensor, dims: Any = None) -> Tensor:
    return (x != 0).sum(dims)


_SHORTHANDS: dict[Any, Callable[..., Any]] = {
    aten.argmin.default: _argmin,
    aten.min.dim: _min,
    aten.min.default: Tensor.amin,
    aten.max.default: Tensor.amax,
    aten.linalg_vector_norm.default: _norm,
    **dict.fromkeys([aten.mv.default, aten.dot.default], _times_vector),
    aten.bmm.default: _small_products,
    **dict.fromkeys([aten._cdist_forward.default, aten._euclidean_dist.default], _distances),
    aten.roll.default: _roll,
    **dict.fromkeys([aten.count_nonzero.default, aten.count_nonzero.dim_IntList], _count_nonzero),
    aten._is_all_true.default: Tensor.all,  # torch.distributions checks its arguments with this
    aten.deg2rad.default: lambda x: x * (math.pi / 180),
}
