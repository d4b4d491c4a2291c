"""A recorded function as compiled kernels over one block of memory, so that a call allocates only its results."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from engine.compiler.native.building import build
from engine.compiler.native.loops import fused
from engine.compiler.native.recording import record
from engine.compiler.native.steps import C_TYPES, Buffer, Kernel, Step, TorchCall, View
from engine.data.batch import to_tensors
from engine.data.columns import Columns, map_columns, nest

_ALIGNMENT = 64
# The compiler will not put a load of bool in vector lanes.
_STORED_AS = {**C_TYPES, torch.bool: C_TYPES[torch.uint8]}


class Program:
    """`function` compiled for columns with the shapes and dtypes of `example`. It takes and gives NumPy arrays.

    It works on the very memory of the weights that `function` uses, so it sees each change to them.
    """

    def __init__(self, function: Callable[[Columns], Mapping[str, Any]], example: Columns) -> None:
        self._function = function
        self._compile(example)

    def __call__(self, columns: Columns) -> Columns:
        self.follow_weights(columns)
        for path, place in self._inputs:
            column: Any = columns
            for key in path:
                column = column[key]
            place[...] = column
        for run in self._parts:
            if run():
                raise IndexError("An index in compiled code is out of range. Set run.compile=false to see where.")
        return map_columns(np.ndarray.copy, self._outputs)

    def follow_weights(self, example: Columns) -> None:
        """Compile again if a weight's `.data` has been rebound."""
        if [*map(Tensor.data_ptr, self.weights)] != self._addresses:
            self._compile(example)

    def _compile(self, example: Columns) -> None:
        recording = record(self._function, to_tensors(example))
        steps = fused(recording.steps, {view.buffer for view in recording.outputs.values()})
        read = {view.buffer for step in steps for view in step.views}
        inputs = {path: view for path, view in recording.inputs.items() if view.buffer in read}
        memory = _Memory([Step([], [*inputs.values()]), *steps, Step([*recording.outputs.values()], [])])
        self._inputs = [(path, memory.tensor(view).numpy()) for path, view in inputs.items()]
        self._outputs = nest((path, memory.tensor(view).numpy()) for path, view in recording.outputs.items())
        self._parts = _parts(steps, memory)
        self.weights = [tensor for tensor in recording.found if isinstance(tensor, nn.Parameter)]
        self._addresses = [weight.data_ptr() for weight in self.weights]
        # All the lasting memory that a call may change, and which of those are weights.
        written = {view.buffer: view.dtype for step in recording.steps for view in step.writes if view.buffer.lasting}
        self.written = [_as_array(buffer.storage, dtype) for buffer, dtype in written.items()]
        held = {weight.untyped_storage().data_ptr() for weight in self.weights}
        self.written_weights = {index for index, buffer in enumerate(written) if buffer.storage.data_ptr() in held}
        self._storages = memory.storages  # the kernels hold bare addresses
        self.left_to_torch = [step.operation for step in steps if isinstance(step, TorchCall)]


class _Memory:
    """A scratch buffer takes the place of one of its size that is finished with, and so is likely in the cache."""

    def __init__(self, steps: Sequence[Step]) -> None:
        last_use = {view.buffer: step for step in steps for view in step.views}
        self._starts: dict[Buffer, int] = {}
        free: dict[int, list[int]] = {}
        end = 0
        for step in steps:
            scratch = {view.buffer: _padded(view.buffer) for view in step.views if not view.buffer.lasting}
            for buffer, size in scratch.items():
                if buffer not in self._starts:
                    self._starts[buffer], end = (free[size].pop(), end) if free.get(size) else (end, end + size)
            for buffer, size in scratch.items():
                if last_use[buffer] is step:
                    free.setdefault(size, []).append(self._starts[buffer])
        self._block = torch.zeros(end, dtype=torch.uint8).untyped_storage()
        self.storages = [self._block, *(buffer.storage for buffer in last_use if buffer.lasting)]

    def tensor(self, view: View) -> Tensor:
        storage = view.buffer.storage if view.buffer.lasting else self._block
        offset = self._starts.get(view.buffer, 0) // view.dtype.itemsize + view.offset
        tensor = torch.empty(0, dtype=view.dtype).set_(storage, offset, view.shape, view.strides)
        tensor = tensor.conj() if view.conjugate else tensor
        return torch.ops.aten._neg_view(tensor) if view.negative else tensor


def _as_array(storage: torch.UntypedStorage, dtype: torch.dtype) -> np.ndarray:
    """Values of a type that NumPy lacks are seen as their bytes."""
    return torch.empty(0, dtype=dtype if dtype in C_TYPES else torch.uint8).set_(storage).numpy()


def _padded(buffer: Buffer) -> int:
    return -(-buffer.storage.nbytes() // _ALIGNMENT) * _ALIGNMENT


def _parts(steps: Sequence[Any], memory: _Memory) -> list[Callable[[], Any]]:
    """Kernels that follow each other run in one call, from a table of each one's address and then its arguments."""
    sources = {step: _definition(step) for step in steps if isinstance(step, Kernel)}
    names = {source: f"kernel{index}" for index, source in enumerate(dict.fromkeys(sources.values()))}
    library = build("\n".join(source.replace("NAME", name) for source, name in names.items()))
    parts: list[Callable[[], Any]] = []
    for native, group in groupby(steps, lambda step: step in sources):
        if not native:
            parts += [_torch_call(step, memory) for step in group]
            continue
        table = []
        for step in group:
            table.append(ctypes.cast(getattr(library, names[sources[step]]), ctypes.c_void_p).value)
            table += [memory.tensor(view).data_ptr() for view in step.views]
        parts.append(partial(library.run, np.ctypeslib.as_ctypes(np.array([*table, 0], np.uintp))))
    return parts


def _definition(kernel: Kernel) -> str:
    kinds = [_STORED_AS[view.dtype] for view in kernel.views]
    apart = "__restrict" if len({view.buffer for view in kernel.views}) == len(kinds) else ""
    parameters = ", ".join(f"{kind}* {apart} p{index}" for index, kind in enumerate(kinds))
    arguments = ", ".join(f"({kind}*)p[{index}]" for index, kind in enumerate(kinds))
    return (
        f"static inline void NAME_body({parameters}) {{\n{kernel.source}\n}}\n"
        f'extern "C" void** NAME(void** p) {{ NAME_body({arguments}); return p + {len(kinds)}; }}'
    )


def _torch_call(step: TorchCall, memory: _Memory) -> Callable[[], None]:
    args, kwargs = tree_map(
        lambda each: memory.tensor(each) if _is_view(each) else each, step.arguments, is_leaf=_is_view
    )
    operation, places = step.operation, [view and memory.tensor(view) for view in step.results]

    def run() -> None:
        for place, result in zip(places, tree_leaves(operation(*args, **kwargs)), strict=True):
            if place is not None:
                place.copy_(result)

    return run


def _is_view(argument: Any) -> bool:
    return isinstance(argument, View)
