"""The steps that carry out each of torch's operations. Those that are not here are left to torch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.compiler.native.indexing import INDEXING
from engine.compiler.native.steps import C_TYPES, Assignment, Kernel, Step, View

_PANEL_DEPTH = 512  # the product's kernel keeps this many rows on the stack
LONGEST_FLOAT_SUM = 2**16  # terms. Added one after another in float32, more would lose the later ones
_WORTH_THREADS = 2**26  # multiplications in a product


def _rounded(function: str, x: Tensor, decimals: int = 0) -> str | None:
    return None if decimals else function + "({0})" if x.is_floating_point() else "{0}"


def _power(x: Tensor | float, power: Tensor | float) -> str | None:
    known = None if isinstance(power, Tensor) else _POWERS.get(power)
    return known or ("__builtin_pow({0}, {1})" if torch.result_type(x, power).is_floating_point else None)


# `{i}` is the operation's argument i, in the result's type. The functions are in kernels.h.
_POWERS: dict[float, str] = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", 0.5: "sqrt({0})", -0.5: "1 / sqrt({0})"}
_QUOTIENTS = {None: "{0} / {1}", "floor": "floor_divide({0}, {1})"}
_POINTWISE: dict[str, Any] = {
    **dict.fromkeys(["clone", "_to_copy"], "{0}"),
    **dict.fromkeys(["copy", "fill", "full", "full_like"], "{1}"),
    "new_full": "{2}",
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros"], "0"),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], "1"),
    **{name: name + "({0})" for name in ("abs", "erf", "exp", "expm1", "log", "log1p", "sigmoid", "sqrt")},
    **{name: name + "({0})" for name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "atanh")},
    **{name: name + "({0}, {1})" for name in ("remainder", "floor_divide")},
    **{name: partial(_rounded, name) for name in ("floor", "ceil", "trunc")},
    "round": partial(_rounded, "rint"),
    "fmod": lambda x, y: "__builtin_fmod({0}, {1})" if torch.result_type(x, y).is_floating_point else None,
    "atan2": "__builtin_atan2({0}, {1})",
    "hypot": "__builtin_hypot({0}, {1})",
    **dict.fromkeys(["sign", "sgn"], "({0} > 0) - ({0} < 0)"),
    **dict.fromkeys(["logical_and", "bitwise_and"], "{0} & {1}"),
    **dict.fromkeys(["logical_or", "bitwise_or"], "{0} | {1}"),
    **dict.fromkeys(["logical_xor", "bitwise_xor"], "{0} ^ {1}"),
    **dict.fromkeys(["maximum", "clamp_min"], "larger({0}, {1})"),
    **dict.fromkeys(["minimum", "clamp_max"], "smaller({0}, {1})"),
    "scalar_tensor": "{0}",
    "logical_not": "!{0}",
    "bitwise_not": lambda x: "!{0}" if x.dtype is torch.bool else "~{0}",
    "neg": "-{0}",
    "reciprocal": "1 / {0}",
    "rsqrt": "1 / sqrt({0})",
    "add": "{0} + {2} * {1}",
    "sub": "{0} - {2} * {1}",
    "rsub": "{1} - {2} * {0}",
    "mul": "{0} * {1}",
    "div": lambda x, y, rounding=None: _QUOTIENTS.get(rounding),
    "pow": _power,
    "addcmul": "{0} + {3} * {1} * {2}",
    "lerp": "{2} < 0.5f ? {0} + {2} * ({1} - {0}) : {1} - (1 - {2}) * ({1} - {0})",
    "where": "{0} ? {1} : {2}",
    "masked_fill": "{1} ? {2} : {0}",
    "clamp": lambda x, low, high: ("{}" if high is None else "smaller({}, {{2}})").format(
        "{0}" if low is None else "larger({0}, {1})"
    ),
    "relu": "{0} < 0 ? 0 : {0}",
    "threshold_backward": "{1} <= {2} ? 0 : {0}",
    "leaky_relu": "{0} > 0 ? {0} : {0} * {1}",
    "leaky_relu_backward": "{1} > 0 ? {0} : {0} * {2}",
    "silu": "{0} * sigmoid({0})",
    "silu_backward": "{0} * sigmoid({1}) * (1 + {1} * sigmoid(-{1}))",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "sigmoid_backward": "{0} * {1} * (1 - {1})",
    "softplus": "{0} * {1} > {2} ? {0} : log1p(exp({0} * {1})) / {1}",
    "softplus_backward": "{1} * {2} > {3} ? {0} : {0} * sigmoid({1} * {2})",
    "huber_loss": lambda x, y, reduction, delta: None if reduction else "huber({0} - {1}, {3})",
    "huber_loss_backward": lambda grad, x, y, reduction, delta: (
        None if reduction else "{0} * smaller(larger({1} - {2}, -{4}), {4})"
    ),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
SUM = "{0} + {1}"
_COMBINATIONS = {
    **dict.fromkeys(["sum", "mean"], SUM),
    **dict.fromkeys(["amax", "any"], "larger({0}, {1})"),
    **dict.fromkeys(["amin", "all"], "smaller({0}, {1})"),
}


class Writer:
    """Collects the steps of one operation."""

    def __init__(self, view: Callable[[Tensor], View]) -> None:
        self.steps: list[Step] = []
        self.view = view

    def assign(self, out: Tensor, code: str, *operands: Any, dtype: torch.dtype | None = None, **how: Any) -> None:
        """`out = code`, where `{i}` is a tensor or a number among `operands`, as `dtype` or else as `out`'s."""
        tensors, terms = list[Tensor](), list[str]()
        for index, operand in enumerate(operands):
            used = f"{{{index}}}" in code
            if used and isinstance(operand, Tensor):
                terms.append(f"(({C_TYPES[dtype or out.dtype]}){{{len(tensors)}}})")
                tensors.append(operand)
            else:
                terms.append(f"(({C_TYPES[dtype or out.dtype]}){_literal(operand)})" if used else "")
        self.raw(out, code.format(*terms), *tensors, **how)

    def raw(self, out: Tensor, code: str, *tensors: Tensor, **how: Any) -> None:
        if out.numel():
            shape = tuple(out.shape)
            written, *read = (self.view(tensor).spread_over(shape) for tensor in (out, *tensors))
            self.steps.append(Assignment(read, [written], code, **how))


def lower(writer: Writer, operation: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
    """Whether `writer` now holds the steps that give `result`."""
    schema, name = operation._schema, operation.overloadpacket.__name__.removesuffix("_")
    if operation.overloadpacket is torch.ops.aten._assert_async:
        writer.steps.append(Kernel([writer.view(args[0])], [], "holds(*p0, FAILED_CHECK);"))
        return True
    if operation.namespace != "aten" or not isinstance(result, Tensor) or any(arg.is_out for arg in schema.arguments):
        return False
    values = [*args, *[kwargs.get(arg.name, arg.default_value) for arg in schema.arguments[len(args) :]]]
    if name in _COMPARISONS:
        writer.assign(result, f"{{0}} {_COMPARISONS[name]} {{1}}", *values, dtype=torch.result_type(*values))
    elif name in ("isnan", "isinf"):
        code = "{0} != {0}" if name == "isnan" else "abs({0}) == __builtin_inf()"
        writer.assign(result, code, *values, dtype=values[0].dtype)
    elif name in _POINTWISE:
        rule = _POINTWISE[name]
        if (code := rule if isinstance(rule, str) else rule(*values)) is None:
            return False
        writer.assign(result, code, *values, dtype=torch.bool if name.startswith("logical") else None)
    elif name in _COMBINATIONS:
        dims = next((value for arg, value in zip(schema.arguments, values, strict=True) if arg.name == "dim"), None)
        return _reduce(writer, result, name, values[0], dims)
    elif name in INDEXING:
        return INDEXING[name](writer, result, *values)
    elif name in _OTHERS and not schema.is_mutable:
        return _OTHERS[name](writer, result, *values) is not False
    else:
        return False
    return True


def _literal(number: float) -> str:
    if isinstance(number, int):
        return f"{number:d}LL"
    return repr(number).replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')


def _reduce(writer: Writer, out: Tensor, name: str, x: Tensor, dims: Any) -> bool:
    if not x.numel() or (name in ("any", "all") and (dims == [] or out.dtype is not torch.bool)):
        return False
    dims = [dim % max(x.ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims or range(x.ndim))]
    totals = out.view([1 if dim in dims else size for dim, size in enumerate(x.shape)])
    if totals.shape == x.shape:
        writer.assign(totals, "{0}", x)
        return True
    firsts = x[tuple(slice(size) for size in totals.shape)]
    writer.assign(totals, "0" if _COMBINATIONS[name] is SUM else "{0}", firsts)
    writer.assign(totals.expand(x.shape), "{0}", x, combine=_COMBINATIONS[name])
    if name == "mean":
        writer.assign(out, "{0} / {1}", out, x.numel() // out.numel())
    return True


def _cat(writer: Writer, out: Tensor, parts: list[Tensor], dim: int) -> None:
    parts = [part for part in parts if part.numel()]
    for place, part in zip(out.split([part.shape[dim] for part in parts], dim) if parts else (), parts, strict=True):
        writer.assign(place, "{0}", part)


def _stack(writer: Writer, out: Tensor, parts: list[Tensor], dim: int) -> None:
    for place, part in zip(out.unbind(dim), parts, strict=True):
        writer.assign(place, "{0}", part)


def _cumsum(writer: Writer, out: Tensor, x: Tensor, dim: int, dtype: Any) -> bool:
    if not x.ndim or not x.numel() or x.shape[dim] > LONGEST_FLOAT_SUM:
        return False
    rest = x.shape[dim] - 1
    writer.assign(out, "{0}", x)
    later = out.narrow(dim, 1, rest)
    writer.assign(later, SUM, later, out.narrow(dim, 0, rest), alone=True)
    return True


def _repeat(writer: Writer, out: Tensor, x: Tensor, counts: list[int]) -> None:
    sizes = [1] * (len(counts) - x.ndim) + list(x.shape)
    tiles = out.view([length for pair in zip(counts, sizes, strict=True) for length in pair])
    writer.assign(tiles, "{0}", x.view([length for size in sizes for length in (1, size)]))


def _flip(writer: Writer, out: Tensor, x: Tensor, dims: list[int]) -> bool:
    if len(dims) != 1 or not x.ndim:
        return False
    return INDEXING["index_select"](writer, out, x, dims[0], torch.arange(x.shape[dims[0]]).flip(0))


def _constant(writer: Writer, out: Tensor, *numbers: Any) -> None:
    writer.assign(out, "{0}", out.clone())


def _product(writer: Writer, out: Tensor, left: Tensor, right: Tensor, start: Tensor | None = None) -> bool:
    (rows, depth), columns = left.shape, right.shape[1]
    work = math.prod([rows, depth, columns])
    if out.dtype is not torch.float32 or not work or not out.is_contiguous():
        return False
    if work >= _WORTH_THREADS and torch.get_num_threads() > 1:
        return False
    if start is not None and columns > 1 and start.expand(out.shape).stride(1) != 1:
        writer.assign(out, "{0}", start)
        start = out
    for part, panel in zip(left.split(_PANEL_DEPTH, 1), right.split(_PANEL_DEPTH), strict=True):
        added = [] if start is None else [start.expand(out.shape)]
        numbers = [*part.shape, columns, *part.stride(), *panel.stride(), added[0].stride(0) if added else -1]
        source = f"Product<{', '.join(map(str, numbers))}>::run(p0, p1, p2, {'p3' if added else 'p0'});"
        writer.steps.append(Kernel([writer.view(each) for each in (part, panel, *added)], [writer.view(out)], source))
        start = out
    return True


def _addmm(writer: Writer, out: Tensor, bias: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> bool:
    return beta == alpha == 1 and _product(writer, out, left, right, bias)


def _bmm(writer: Writer, out: Tensor, left: Tensor, right: Tensor) -> bool:
    return len(out) <= 16 and all(_product(writer, *each) for each in zip(out, left, right, strict=True))


_OTHERS: dict[str, Callable[..., bool | None]] = {
    **dict.fromkeys(["empty", "empty_like", "empty_strided", "new_empty"], lambda *_: None),
    **dict.fromkeys(["arange", "eye"], _constant),
    "cat": _cat,
    "stack": _stack,
    "cumsum": _cumsum,
    "repeat": _repeat,
    "flip": _flip,
    "mm": _product,
    "addmm": _addmm,
    "bmm": _bmm,
}
