"""Has TorchInductor call the kernel in `matmul.h` for small matrix products.

At these sizes a BLAS spends much of its time choosing and packing, and torch's leaves AVX-512 unused on AMD.
Importing this module imports TorchInductor, which is slow.
"""

import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.lowering import register_lowering

_SOURCE = Path(__file__).with_suffix(".h").read_text(encoding="utf-8")
_LARGEST = 1024  # the kernel keeps a panel on the stack, and does not block for the cache

# Compiled code is cached under the operator's name, so the name changes with the source.
_NAME = f"matmul_{zlib.crc32(_SOURCE.encode() + Path(__file__).read_bytes()):08x}"
_library = torch.library.Library("treadle", "FRAGMENT")
_library.define(f"{_NAME}(Tensor left, Tensor right, Tensor? bias=None) -> Tensor")
_operator = getattr(torch.ops.treadle, _NAME).default


def _in_torch(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return left.mm(right) if bias is None else bias.addmm(left, right)


_library.impl(_NAME, _in_torch, "CompositeExplicitAutograd")


def use_own_matmul(graph: fx.Graph) -> None:
    """Replace the products that the kernel suits. It uses one thread."""
    for node in graph.nodes:
        if node.target not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) or node.kwargs:
            continue
        *bias, left, right = node.args
        result, depth = node.meta["val"], left.meta["val"].shape[1]
        small = all(isinstance(size, int) and 0 < size <= _LARGEST for size in (*result.shape, depth))
        if small and result.dtype is torch.float32 and all(b.meta["val"].shape == result.shape[1:] for b in bias):
            node.target, node.args = _operator, (left, right, *bias)


class _Call(ir.ExternKernelOut):
    def codegen(self, wrapper: Any) -> None:
        if _SOURCE not in wrapper.header.getvalue():
            wrapper.header.splice(_SOURCE)
        operands: list[Any] = [self, *self.inputs]
        left, right = operands[1:3]
        numbers = [*left.get_size(), right.get_size()[1], *left.get_stride(), *right.get_stride()]
        pointers = [f"(float*){each.get_name()}.data_ptr() + {each.get_layout().offset}" for each in operands]
        wrapper.writeline(f"treadle::matmul<{', '.join(map(str, numbers))}>({', '.join(pointers)});")


@register_lowering(_operator, type_promotion_kind=None)
def _lower(left: Any, right: Any, bias: Any = None) -> Any:
    operands = [_Call.realize_input(left), _Call.realize_input(right)]
    if bias is not None:
        operands.append(_Call.require_contiguous(_Call.realize_input(bias)))
    layout = ir.FixedLayout(left.get_device(), torch.float32, [left.get_size()[0], right.get_size()[1]])
    return ir.TensorBox.create(_Call(layout, operands, op_overload=_operator))
