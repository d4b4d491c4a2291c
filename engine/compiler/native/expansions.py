"""Operations that are recorded as simpler ones. Each returns NotImplemented for a case that it leaves alone."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.compiler.foreach import PREFIX, one_by_one
from engine.compiler.native.convolutions import convolution, convolution_backward
from engine.compiler.native.operations import LONGEST_FLOAT_SUM

aten = torch.ops.aten


def expansion_of(operation: Any) -> Callable[..., Any]:
    name = operation.overloadpacket.__name__
    if name.startswith(PREFIX) and hasattr(Tensor, name.removeprefix(PREFIX)):
        return partial(one_by_one, name.removeprefix(PREFIX))
    return _EXPANSIONS.get(operation, operation.decompose)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = (x - x.amax(dim, True)).exp()
    return weights / weights.sum(dim, True)


def _logsumexp(x: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
    top = x.amax(dims, True)
    top = torch.where(top.abs() == torch.inf, 0, top)
    total = (x - top).exp().sum(dims, keepdim)
    return total.log() + top.view(total.shape)


def _variance(x: Tensor, dims: list[int] | None = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    squares = (x - x.mean(dims, True)).square().sum(dims, keepdim)
    return squares / max(x.numel() // max(squares.numel(), 1) - (1 if correction is None else correction), 0)


def _norm(x: Tensor, order: Any = 2, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return x.square().sum(dims, keepdim).sqrt() if order == 2 and dtype is None else NotImplemented


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return scale * torch.where(x > 0, x, alpha * ((x * input_scale).exp() - 1))


def _elu_backward(grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor) -> Any:
    if is_result:
        return NotImplemented
    return grad * scale * torch.where(x > 0, 1, alpha * input_scale * (x * input_scale).exp())


def _threshold_backward(grad: Tensor, x: Tensor, threshold: float) -> Any:
    """A loop over images in two layouts would branch at each pixel. Flat, this joins no loop that reorders them."""
    if x.ndim != 4 or grad.shape != x.shape or grad.stride() == x.stride():
        return NotImplemented
    return aten.threshold_backward(grad.reshape(-1), x.reshape(-1), threshold).view(x.shape)


def _normal_cdf(x: Tensor) -> Tensor:
    return 0.5 * (1 + (x * math.sqrt(0.5)).erf())


def _gelu(x: Tensor, *, approximate: str = "none") -> Any:
    return x * _normal_cdf(x) if approximate == "none" else NotImplemented


def _gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Any:
    if approximate != "none":
        return NotImplemented
    return grad * (_normal_cdf(x) + x * (-0.5 * x * x).exp() / math.sqrt(2 * math.pi))


def _mish_gate(x: Tensor) -> Tensor:
    """tanh(softplus(x)), with no logarithm. By 20 it is 1, and the square would go on to overflow."""
    growth = x.clamp(max=20).exp()
    excess = growth * (growth + 2)
    return excess / (excess + 2)


def _mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = _mish_gate(x)
    return grad * (gate + x * x.sigmoid() * (1 - gate * gate))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _moments(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    mean = x.mean(dims, True)
    return mean, (x - mean).square().mean(dims, True)


def _through_moments(slope: Tensor, standard: Tensor, dims: list[int]) -> Tensor:
    """A gradient of standardised values, less what moving their mean and variance takes back."""
    return slope - slope.mean(dims, True) - standard * (slope * standard).mean(dims, True)


def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    mean, variance = _moments(x := x.contiguous(), list(range(x.ndim - len(shape), x.ndim)))
    scale = (variance + eps).rsqrt()
    return _affine((x - mean) * scale, weight, bias), mean, scale


def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: list[bool],
) -> Any:
    rows, dims = list(range(x.ndim - len(shape))), list(range(x.ndim - len(shape), x.ndim))
    if not rows:
        return NotImplemented
    standard = (x - mean) * scale
    of_x = scale * _through_moments(_affine(grad, weight), standard, dims)
    return _only(wanted, of_x, (grad * standard).sum(rows), grad.sum(rows))


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """That of images stays with torch."""
    if x.ndim != 2 or not len(x):
        return NotImplemented
    mean, variance = (each[0] for each in _moments(x, [0])) if training else (running_mean, running_variance)
    if mean is None or variance is None:
        return NotImplemented
    if training and running_mean is not None and running_variance is not None:
        running_mean.lerp_(mean, momentum)
        running_variance.lerp_(variance * len(x) / (len(x) - 1), momentum)
    scale = (variance + eps).rsqrt()
    saved = (mean, scale) if training else (x.new_empty(0), x.new_empty(0))
    return _affine((x - mean) * scale, weight, bias), *saved


def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    mean: Tensor,
    scale: Tensor,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> Any:
    if x.ndim != 2 or not len(x):
        return NotImplemented
    if not training:
        mean, scale = running_mean, (running_variance + eps).rsqrt()
    standard = (x - mean) * scale
    of_x = _affine(scale, weight) * (_through_moments(grad, standard, [0]) if training else grad)
    return _only(wanted, of_x, (grad * standard).sum(0), grad.sum(0))


def _only(wanted: list[bool], *grads: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(each if is_wanted else None for each, is_wanted in zip(grads, wanted, strict=True))


def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None or not x.ndim:
        return NotImplemented
    places = torch.arange(x.shape[dim]).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    return torch.where((x == x.amax(dim, True)) | (x != x), places, x.shape[dim]).amin(dim, keepdim)


def _searchsorted(ordered: Tensor, values: Tensor, **how: Any) -> Any:
    """Among few whole numbers, counting the smaller ones is quicker than calling torch."""
    if (
        how
        or ordered.ndim != 1
        or not ordered.dtype is values.dtype is torch.int64
        or len(ordered) * values.numel() > 2**16
    ):
        return NotImplemented
    return (ordered < values.unsqueeze(-1)).sum(-1)


def _long_sum(
    total: Callable[..., Tensor], x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    terms = math.prod(x.shape[dim] for dim in dims) if dims and x.ndim else x.numel()
    if terms <= LONGEST_FLOAT_SUM or (dtype or x.dtype) is not torch.float32:
        return NotImplemented
    return total(x.double(), dims, keepdim).float()


def _placed(part: Tensor, shape: Sequence[int], place: Callable[[Tensor], Tensor], fill: float = 0) -> Tensor:
    whole = torch.full(shape, fill, dtype=part.dtype)
    place(whole).copy_(part)
    return whole


def _pad(x: Tensor, widths: list[int], fill: float = 0) -> Any:
    if min(widths, default=0) < 0:
        return NotImplemented
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * (x.ndim - len(widths) // 2)][::-1]
    shape = [size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)]
    inner = tuple(slice(before, before + size) for size, (before, _) in zip(x.shape, pairs, strict=True))
    return _placed(x, shape, lambda whole: whole[inner], fill)


_EXPANSIONS: dict[Any, Callable[..., Any]] = {
    aten._log_softmax.default: _log_softmax,
    aten._log_softmax_backward_data.default: lambda grad, out, dim, _: grad - out.exp() * grad.sum(dim, True),
    aten._softmax.default: _softmax,
    aten._softmax_backward_data.default: lambda grad, out, dim, _: out * (grad - (grad * out).sum(dim, True)),
    aten.logsumexp.default: _logsumexp,
    aten.var.correction: _variance,
    aten.std.correction: lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    aten.linalg_vector_norm.default: _norm,
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList], partial(_long_sum, torch.sum)),
    **dict.fromkeys([aten.mean.default, aten.mean.dim], partial(_long_sum, torch.mean)),
    aten.elu.default: _elu,
    aten.elu_backward.default: _elu_backward,
    aten.threshold_backward.default: _threshold_backward,
    aten.gelu.default: _gelu,
    aten.gelu_backward.default: _gelu_backward,
    aten.mish.default: lambda x: x * _mish_gate(x),
    aten.mish_backward.default: _mish_backward,
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten.native_batch_norm.default: _batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.convolution.default: convolution,
    aten.convolution_backward.default: convolution_backward,
    aten.argmax.default: _argmax,
    aten.searchsorted.Tensor: _searchsorted,
    aten.max.dim: lambda x, dim, keepdim=False: (x.amax(dim, keepdim), x.argmax(dim, keepdim)),
    aten.constant_pad_nd.default: _pad,
    aten.slice_backward.default: lambda grad, shape, *how: _placed(grad, shape, lambda whole: aten.slice(whole, *how)),
    aten.select_backward.default: lambda grad, shape, *how: _placed(grad, shape, lambda whole: whole.select(*how)),
}
