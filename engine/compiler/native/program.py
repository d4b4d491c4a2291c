"""A recorded function as compiled kernels over one block of memory, so that a call allocates only its results."""

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from engine.compiler.native.building import build
from engine.compiler.native.loops import fused
from engine.compiler.native.recording import Path, record
from engine.compiler.native.steps import C_TYPES, Buffer, Kernel, Step, TorchCall, View
from engine.data.batch import to_tensors
from engine.data.columns import Columns, map_columns, nest

_ALIGNMENT = 64
_FAULTS = {  # by their numbers in kernels.h
    1: (IndexError, "An index is out of range"),
    2: (ZeroDivisionError, "A whole number was divided by 0"),
    3: (RuntimeError, "One of torch's checks on its arguments failed"),
}
# The compiler will not put a load of bool in vector lanes.
_STORED_AS = {**C_TYPES, torch.bool: C_TYPES[torch.uint8]}

Part = Callable[[int, int], None]  # it runs for the turns from the first number up to the second


class Move(NamedTuple):
    """A copy between dense arrays. One that has an axis more gives or takes the row of the present turn."""

    to: np.ndarray
    source: np.ndarray

    def arguments(self) -> list[int]:
        size = min(self.to.nbytes, self.source.nbytes)
        return [*(each.ctypes.data for each in self), size, *(size * (each.nbytes > size) for each in self)]


def fill(places: Iterable[tuple[Path, np.ndarray]], columns: Columns) -> None:
    for path, place in places:
        column: Any = columns
        for key in path:
            column = column[key]
        place[...] = column


class Program:
    """`function` compiled for columns with the shapes and dtypes of `example`. It takes and gives NumPy arrays.

    It works on the very memory of the weights that `function` uses, so it sees each change to them. If a weight gets
    other memory, it compiles again. That holds for every tensor that `function` finds for itself if `follows_all`,
    which is asked after recording, says so.
    """

    def __init__(
        self, function: Callable[[Columns], Mapping[str, Any]], example: Columns, follows_all: Callable[[], bool] = bool
    ) -> None:
        self._function, self._follows_all = function, follows_all
        self._compile(example)

    def __call__(self, columns: Columns) -> Columns:
        if self.has_lost_weights:
            self._compile(columns)
        fill(self.inputs, columns)
        for run in self._parts:
            run(0, 1)
        return map_columns(np.ndarray.copy, self.outputs)

    @property
    def has_lost_weights(self) -> bool:
        """Whether the `.data` of a tensor that it follows has been rebound."""
        return [*map(Tensor.data_ptr, self._followed)] != self._addresses

    def follow_weights(self, example: Columns) -> None:
        if self.has_lost_weights:
            self._compile(example)

    def array(self, view: View) -> np.ndarray:
        return self._memory.tensor(view).numpy()

    def parts(self, steps: Sequence[Step | Move]) -> list[Part]:
        """Kernels that follow each other run in one call, from a table of each one's address and then its arguments."""
        parts: list[Part] = []
        for by_torch, group in groupby(steps, lambda step: isinstance(step, TorchCall)):
            if by_torch:
                parts += [_torch_call(cast(TorchCall, step), self._memory) for step in group]
            else:
                parts.append(_native_call(self._library, [word for step in group for word in self._entry(step)]))
        return parts

    def _entry(self, step: Step | Move) -> list[int]:
        if isinstance(step, Move):
            return [_address(self._library.move), *step.arguments()]
        kernel = getattr(self._library, self._names[step])
        return [_address(kernel), *(self._memory.address(view) for view in step.views)]

    def _compile(self, example: Columns) -> None:
        recording = record(self._function, to_tensors(example))
        steps = fused(recording.steps, {view.buffer for view in recording.outputs.values()})
        read = {view.buffer for step in steps for view in step.views}
        inputs = {path: view for path, view in recording.inputs.items() if view.buffer in read}
        self._memory = _Memory([Step([], [*inputs.values()]), *steps, Step([*recording.outputs.values()], [])])
        self.inputs = [(path, self.array(view)) for path, view in inputs.items()]
        self.outputs = nest((path, self.array(view)) for path, view in recording.outputs.items())
        self._library, self._names = _built(steps)
        self.steps, self._parts = steps, self.parts(steps)
        self.weights = [tensor for tensor in recording.found if isinstance(tensor, nn.Parameter)]
        self._followed = recording.found if self._follows_all() else self.weights
        self._addresses = [*map(Tensor.data_ptr, self._followed)]
        # All the lasting memory that a call may change, and which of those are weights.
        written = {view.buffer: view.dtype for step in recording.steps for view in step.writes if view.buffer.lasting}
        self.written = [_as_array(buffer.storage, dtype) for buffer, dtype in written.items()]
        held = {weight.untyped_storage().data_ptr() for weight in self.weights}
        self.written_weights = {index for index, buffer in enumerate(written) if buffer.storage.data_ptr() in held}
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
        self._block = _zeros(end)
        for buffer in self._starts:
            buffer.storage = self._block  # which frees what the recording made

    def address(self, view: View) -> int:
        """It holds for as long as the view is kept."""
        return view.buffer.storage.data_ptr() + self._starts.get(view.buffer, 0) + view.offset * view.dtype.itemsize

    def tensor(self, view: View) -> Tensor:
        offset = self._starts.get(view.buffer, 0) // view.dtype.itemsize + view.offset
        tensor = torch.empty(0, dtype=view.dtype).set_(view.buffer.storage, offset, view.shape, view.strides)
        tensor = tensor.conj() if view.conjugate else tensor
        return torch.ops.aten._neg_view(tensor) if view.negative else tensor


def _zeros(size: int) -> torch.UntypedStorage:
    """NumPy asks the system for huge pages, and does not touch them. Each of torch's small ones takes a fault."""
    room = np.zeros(size + _ALIGNMENT, np.uint8)
    return torch.from_numpy(room[-room.ctypes.data % _ALIGNMENT :]).untyped_storage()


def _as_array(storage: torch.UntypedStorage, dtype: torch.dtype) -> np.ndarray:
    """Values of a type that NumPy lacks are seen as their bytes."""
    return torch.empty(0, dtype=dtype if dtype in C_TYPES else torch.uint8).set_(storage).numpy()


def _padded(buffer: Buffer) -> int:
    return -(-buffer.storage.nbytes() // _ALIGNMENT) * _ALIGNMENT


def _built(steps: Sequence[Step]) -> tuple[ctypes.CDLL, dict[Step, str]]:
    """The library, and the name there of each step's kernel."""
    sources = {step: _definition(step) for step in steps if isinstance(step, Kernel)}
    names = {source: f"kernel{index}" for index, source in enumerate(dict.fromkeys(sources.values()))}
    library = build("\n".join(source.replace("NAME", name) for source, name in names.items()))
    return library, {step: names[source] for step, source in sources.items()}


def _address(function: Any) -> int:
    return cast(int, ctypes.cast(function, ctypes.c_void_p).value)


def _native_call(library: ctypes.CDLL, words: list[int]) -> Part:
    function, table = library.run, np.ctypeslib.as_ctypes(np.array([*words, 0], np.uintp))

    def run(first: int, last: int) -> None:
        if fault := function(table, first, last):
            kind, what = _FAULTS[fault]
            raise kind(f"{what} in compiled code. Set run.compile=false to see where.")

    return run


def _definition(kernel: Kernel) -> str:
    kinds = [_STORED_AS[view.dtype] for view in kernel.views]
    apart = "__restrict" if len({view.buffer for view in kernel.views}) == len(kinds) else ""
    parameters = ", ".join(f"{kind}* {apart} p{index}" for index, kind in enumerate(kinds))
    arguments = ", ".join(f"({kind}*)p[{index}]" for index, kind in enumerate(kinds))
    return (
        f"static inline void NAME_body({parameters}) {{\n{kernel.source}\n}}\n"
        f'extern "C" void** NAME(void** p) {{ NAME_body({arguments}); return p + {len(kinds)}; }}'
    )


def _torch_call(step: TorchCall, memory: _Memory) -> Part:
    args, kwargs = tree_map(
        lambda each: memory.tensor(each) if _is_view(each) else each, step.arguments, is_leaf=_is_view
    )
    operation, places = step.operation, [view and memory.tensor(view) for view in step.results]

    def run(first: int, last: int) -> None:
        for place, result in zip(places, tree_leaves(operation(*args, **kwargs)), strict=True):
            if place is not None:
                place.copy_(result)

    return run


def _is_view(argument: Any) -> bool:
    return isinstance(argument, View)
