"""What a recorded function is made of: steps that read and write strided views of buffers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "long long",
    torch.int32: "int",
    torch.int16: "short",
    torch.int8: "signed char",
    torch.uint8: "unsigned char",
    torch.bool: "bool",
}


@dataclass(eq=False)
class Buffer:
    storage: torch.UntypedStorage
    lasting: bool  # it was there before the function ran, as a weight is; the others are scratch


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugate: bool = False  # torch leaves these two to whatever reads the view
    negative: bool = False

    def spread_over(self, shape: tuple[int, ...]) -> "View":
        """Broadcast to that shape, less its axes of length 1."""
        own = (stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        axes = [axis for axis in zip(shape, [*[0] * (len(shape) - len(self.shape)), *own], strict=True) if axis[0] != 1]
        return self._replace(shape=tuple(size for size, _ in axes), strides=tuple(stride for _, stride in axes))


@dataclass(eq=False)
class Step:
    reads: Sequence[View]
    writes: Sequence[View]

    @property
    def views(self) -> list[View]:
        return [*self.writes, *self.reads]


@dataclass(eq=False)
class Assignment(Step):
    """For each index of one shape, the written view becomes `code`, in which `{i}` stands for `reads[i]`.

    With `combine` it is a reduction: the written view has strides of 0, and `combine` joins its old value to the new.
    """

    code: str
    combine: str | None = None
    alone: bool = False  # it reads other indices than its own, so it shares no loop


@dataclass(eq=False)
class Kernel(Step):
    """A call of C++, in which `p{i}` points to the start of `views[i]`."""

    source: str


@dataclass(eq=False)
class TorchCall(Step):
    """An operation that torch itself runs. `arguments` hold views in place of tensors."""

    operation: Any
    arguments: tuple[Any, Any]
    results: Sequence[View | None]
    is_needed: bool = False  # even if nothing reads its results: it draws random numbers, or asserts
