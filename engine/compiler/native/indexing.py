"""Operations that read or write at places which other tensors give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from engine.compiler.native.operations import Writer


class _Places(NamedTuple):
    """Elements of a tensor. `code` finds each from `operands`: where it would be at index 0, and then the indices."""

    code: str
    operands: list[Tensor]

    def read(self, writer: Writer, out: Tensor) -> None:
        writer.raw(out, self.code, *self.operands, alone=True)

    def write(self, writer: Writer, values: Tensor, adds: bool) -> None:
        # An assignment must give its own element a value, so it gives that the one it has.
        how = "=" if not adds else "|=" if values.dtype is torch.bool else "+="  # a flag is stored as a byte
        code = f"{self.code} {how} {{{len(self.operands)}}}, {{0}}"
        writer.raw(self.operands[0], code, *self.operands, values, alone=True)


def _along(x: Tensor, dim: int, index: Tensor, shape: Sequence[int]) -> _Places:
    strides = [0 if axis == dim % x.ndim else stride for axis, stride in enumerate(x.stride())]
    return _Places(f"(&{{0}})[within({{1}}, {x.shape[dim]}) * {x.stride(dim)}]", [x.as_strided(shape, strides), index])


def _indexed(x: Tensor, indices: Sequence[Tensor | None]) -> _Places | None:
    """Those of `x[indices]`. The indices' axes take their place if they are neighbours, and else come first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not x.numel() or any(index.dtype not in (torch.int64, torch.int32) for index in given.values()):
        return None
    joint = list(torch.broadcast_tensors(*given.values())[0].shape)
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    shape, strides = ([each[axis] for axis in range(x.ndim) if axis not in given] for each in (x.shape, x.stride()))
    spread = [index[(..., *[None] * (len(shape) - first))] for index in given.values()]
    shape[first:first], strides[first:first] = joint, [0] * len(joint)
    terms = (f"from_either_end({{{at}}}, {x.shape[axis]}) * {x.stride(axis)}" for at, axis in enumerate(given, 1))
    return _Places(f"(&{{0}})[{' + '.join(terms)}]", [x.as_strided(shape, strides), *spread])


def _gather(writer: Writer, out: Tensor, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> bool:
    if not (x.ndim and index.ndim and x.numel()):
        return False
    _along(x, dim, index, out.shape).read(writer, out)
    return True


def _index_select(writer: Writer, out: Tensor, x: Tensor, dim: int, index: Tensor) -> bool:
    return bool(x.ndim) and _gather(writer, out, x, dim, index.view(-1, *[1] * (x.ndim - 1 - dim % x.ndim)))


def _index(writer: Writer, out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> bool:
    if (places := _indexed(x, indices)) is not None:
        places.read(writer, out)
    return places is not None


def _index_put(
    writer: Writer, out: Tensor, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool
) -> bool:
    _start_from(writer, out, x)
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype is torch.bool and not adds:
        rest = x.ndim - mask.ndim
        if values.ndim <= rest or values.numel() == 1:  # then all that are chosen get the same
            same = values if values.ndim <= rest else values.squeeze()
            writer.assign(out, "{0} ? {1} : {2}", mask[(..., *[None] * rest)], same, out)
            return True
    if (places := _indexed(out, indices)) is None or values.ndim > places.operands[0].ndim:
        return False
    places.write(writer, values, adds)
    return True


def _scatter(
    writer: Writer, out: Tensor, x: Tensor, dim: int, index: Tensor, values: Tensor | float, reduce: str | None = None
) -> bool:
    if not (x.ndim and x.numel() and index.ndim) or reduce not in (None, "add"):
        return False
    if not isinstance(values, Tensor):
        values = x.new_full((), values).expand(index.shape)
    _start_from(writer, out, x)
    _along(out, dim, index, index.shape).write(writer, values[tuple(map(slice, index.shape))], reduce == "add")
    return True


def _start_from(writer: Writer, out: Tensor, x: Tensor) -> None:
    if out is not x:  # as it is for an operation in place
        writer.assign(out, "{0}", x)


INDEXING: dict[str, Callable[..., bool]] = {
    "gather": _gather,
    "index_select": _index_select,
    "index": _index,
    "index_put": _index_put,
    "scatter": _scatter,
    "scatter_add": lambda *arguments: _scatter(*arguments, reduce="add"),  # type: ignore[misc]
}
