"""A traced function run on NumPy, whose calls cost a fraction of torch's on the tiny arrays of acting.

The weights are views of the model's own memory, so they are never stale.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import fx

from engine.data.batch import to_tensors
from engine.data.columns import Columns
from policies.execution.tracing import nest, pick, trace

aten = torch.ops.aten


def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=dtype).numpy().dtype


def _addmm(bias: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    product = left.dot(right)
    product += bias
    return product


def _slice(x: np.ndarray, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]


def _select(x: np.ndarray, axis: int, index: int) -> Any:
    return x[(slice(None),) * (axis % x.ndim) + (index,)]


def _split(x: np.ndarray, size: int, axis: int = 0) -> list[np.ndarray]:
    return [_slice(x, axis, start, start + size) for start in range(0, x.shape[axis], size)]


def _softmax(x: np.ndarray, axis: int, half_to_float: bool) -> np.ndarray:
    weights = np.exp(x - np.maximum.reduce(x, axis, keepdims=True))
    return weights / np.add.reduce(weights, axis, keepdims=True)


_OPERATIONS: dict[Any, Callable[..., Any]] = {
    aten.addmm.default: _addmm,
    aten.mm.default: np.dot,
    aten.t.default: lambda x: x.T,
    aten.relu.default: lambda x: np.maximum(x, 0),
    aten.tanh.default: np.tanh,
    aten.sigmoid.default: lambda x: 0.5 * np.tanh(0.5 * x) + 0.5,
    aten._softmax.default: _softmax,
    aten.exp.default: np.exp,
    aten.neg.default: np.negative,
    aten.add.Tensor: np.add,
    aten.sub.Tensor: np.subtract,
    aten.mul.Tensor: np.multiply,
    aten.div.Tensor: np.divide,
    aten.eq.Tensor: np.equal,
    aten.eq.Scalar: np.equal,
    aten.lt.Tensor: np.less,
    aten.le.Tensor: np.less_equal,
    aten.pow.Tensor_Scalar: operator.pow,
    aten.clamp.default: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    aten.bitwise_not.default: np.invert,
    aten.bitwise_or.Tensor: np.bitwise_or,
    aten.any.dim: lambda x, axis, keep=False: np.logical_or.reduce(x, axis, keepdims=keep),
    aten.masked_fill.Scalar: lambda x, mask, value: np.where(mask, x.dtype.type(value), x),
    aten.cumsum.default: lambda x, axis: x.cumsum(axis),
    aten.sum.dim_IntList: lambda x, axes, keep=False: np.add.reduce(x, tuple(axes), keepdims=keep),
    aten.where.self: np.where,
    aten.argmax.default: lambda x, axis: x.argmax(axis),
    aten.mean.dim: lambda x, axes, keep=False: np.add.reduce(x, tuple(axes), keepdims=keep) / _size(x, axes),
    aten.cat.default: np.concatenate,
    aten.view.default: lambda x, shape: x.reshape(shape),
    aten._unsafe_view.default: lambda x, shape: x.reshape(shape),
    aten.clone.default: np.copy,
    aten.split.Tensor: _split,
    operator.getitem: operator.getitem,
    aten.unsqueeze.default: np.expand_dims,
    aten.expand.default: np.broadcast_to,
    aten.slice.Tensor: _slice,
    aten.index_select.default: lambda x, axis, index: x.take(index, axis),
    aten.select.int: _select,
    aten.detach.default: lambda x: x,
    aten.alias.default: lambda x: x,
    aten._to_copy.default: lambda x, dtype: x.astype(dtype),
}


def _size(x: np.ndarray, axes: list[int]) -> int:
    size = 1
    for axis in axes:
        size *= x.shape[axis]
    return size


def lower_to_numpy(function: Callable[[Columns], Mapping[str, Any]], example: Columns) -> Callable[[Columns], Any]:
    """The same function on arrays shaped like `example`. Raises NotImplementedError for an operation it lacks."""
    traced = trace(function, to_tensors(example))
    for node in traced.graph.graph.nodes:
        if node.op == "call_function":
            _lower(node)
    traced.graph.recompile()
    forward, state = traced.graph.forward, traced.state_as(torch.Tensor.numpy)

    def run(columns: Columns) -> Columns:
        return nest(traced.outputs, forward(*pick(columns, traced.inputs), *state()))

    return run


def _lower(node: fx.Node) -> None:
    if node.target is aten._to_copy.default:
        node.args, node.kwargs = (node.args[0], _numpy_dtype(node.meta["val"].dtype).name), {}
    if node.target is aten.clone.default:
        node.kwargs = {}  # a memory layout, which NumPy's reshape does not need
    if node.target not in _OPERATIONS or node.kwargs:
        raise NotImplementedError(f"no NumPy form of {node.target}")
    node.target = _OPERATIONS[node.target]
