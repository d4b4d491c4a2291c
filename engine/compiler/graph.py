"""Running a function of tensors as a CUDA graph, which launches all of its kernels in one call."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from engine.compiler.branches import Branches, can_branch
from engine.compiler.compilers import FIRST_CHECKS, Function, Guard, MismatchError, PythonStateError, next_check
from engine.compiler.foreach import foreach
from engine.compiler.native.recording import UntraceableError
from engine.compiler.python_state import PythonState, no_garbage_collection
from engine.compiler.watch import Watch, address_of
from engine.data.batch import to_tensors
from engine.data.columns import Columns, leaves, map_columns, map_paths
from engine.data.transfers import Parcel, Path, can_be_packed, to_device

_WAITED = "called a synchronizing CUDA operation"


class Graph:
    """`function` for columns like `example`, which may be on the host. The next call overwrites what it returns.

    Every call does its work just once, with the same kernels whether it is replayed or not. If the function does
    what a graph cannot repeat, that is raised within `guard()`. If that swallows it, the function goes on eagerly.
    """

    def __init__(self, function: Function, example: Columns, device: torch.device, guard: Guard) -> None:
        self._function, self._guard = function, guard
        self._device, self._gpu = device, torch.get_device_module(device)
        self._stream = self._gpu.Stream(device)
        self._inputs = _Inputs(example, device)
        self._python, self._given_up = PythonState(function), False
        self._calls, self._next_check = 0, 1
        self._start_again()

    def __call__(self, columns: Columns) -> Any:
        with self._gpu.device(self._device):  # a graph is captured and replayed on the current one
            return self._called(columns)

    def _called(self, columns: Columns) -> Any:
        if self._graph is not None and [*map(_start, self._weights)] != self._addresses:  # a `.data` has been rebound
            self._start_again()
        if self._graph is not None and (change := self._python.changed_since()):
            self._keeping(partial(_raise, PythonStateError(change)))
        self._calls += 1
        if self._graph is not None and self._calls != self._next_check:
            self._inputs.fill(columns, only_used=True)
            self._graph.replay()
            return self._outputs
        self._inputs.fill(columns)
        if self._given_up:
            return self._run()
        if self._calls == FIRST_CHECKS + 1:
            return self._captured()
        self._next_check = next_check(self._calls)
        return self._watched()

    def _start_again(self) -> None:
        self._graph: Any = None
        self._watch = Watch()  # the latest; it keeps alive all the memory that the graph reads
        self._calls, self._next_check = 0, 1

    def _run(self) -> Any:
        with torch.autograd.set_multithreading_enabled(False):  # or the backward pass would be in an unwatched thread
            return self._function(map_columns(Tensor.detach, self._inputs.columns))

    def _watched(self) -> Any:
        watch, main = Watch(self._watch.trace if self._calls >= FIRST_CHECKS else None), self._gpu.current_stream()
        self._stream.wait_stream(main)
        with self._gpu.stream(self._stream), self._noting_waits(watch):
            with self._python.watching(), watch:
                outputs = self._run()
            effect = self._python.side_effect()
        main.wait_stream(self._stream)
        if self._calls > 1:  # in the first, CUDA's libraries set themselves up, and caches fill
            self._keeping(partial(_raise, PythonStateError(effect)) if effect else partial(self._accept, watch))
        return outputs

    @contextmanager
    def _noting_waits(self, watch: Watch) -> Iterator[None]:
        """Some kernels wait for the device within themselves, and CUDA does not recover well from a failed capture."""
        before = self._gpu.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", _WAITED)
            self._gpu.set_sync_debug_mode("warn")
            caught.clear()  # of the notice that this mode is a prototype
            try:
                yield
            finally:
                self._gpu.set_sync_debug_mode(before)
        for each in caught:
            if str(each.message).startswith(_WAITED):
                watch.obstacle = watch.obstacle or "one of its operations waits for the device, as `x[mask] = y` does"
            else:
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)

    def _captured(self) -> Any:
        self._keeping(self._capture)
        if self._graph is None:
            return self._run()
        self._graph.replay()
        return self._outputs

    def _capture(self) -> None:
        graph, trace = self._gpu.CUDAGraph(), self._watch.trace
        watch = Branches(trace, self._device) if can_branch(self._watch) else Watch(trace)
        with (
            no_garbage_collection(),  # it might destroy an earlier graph, which CUDA forbids during a capture
            self._gpu.stream(self._stream),  # a capture that fails does not leave its stream
            self._gpu.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            watch,
        ):
            self._outputs = self._run()
        self._accept(watch)
        follows_all = self._python.ran_users_code()
        self._weights = [each for each in watch.tensors.values() if follows_all or isinstance(each, nn.Parameter)]
        self._graph = graph
        self._addresses = [*map(_start, self._weights)]
        self._inputs.keep_to({*watch.found, *(address_of(output) for _, output in leaves(self._outputs))})

    def _accept(self, watch: Watch) -> None:
        if watch.obstacle:
            raise (MismatchError if self._calls > FIRST_CHECKS else UntraceableError)(watch.obstacle)
        self._watch = watch

    def _keeping(self, attempt: Callable[[], None]) -> None:
        """Give the graph up, unless this succeeds."""
        graph, self._graph, self._given_up = self._graph, None, True
        with self._guard():
            attempt()
            self._graph, self._given_up = self._graph or graph, False


def _raise(error: Exception) -> NoReturn:
    raise error


def _start(weight: Tensor) -> int:
    return weight.data_ptr()


class _Inputs:
    """The memory that a graph reads its columns from. Small ones from the host arrive in one copy."""

    def __init__(self, example: Columns, device: torch.device) -> None:
        self._device, tensors = device, to_tensors(example)
        small = {path: column for path, column in leaves(tensors) if can_be_packed(column)}
        self._parcel = Parcel(small, device) if small else None
        self._others = self._used = {
            path: to_device(column.detach(), device).clone(memory_format=torch.contiguous_format)
            for path, column in leaves(tensors)
            if path not in small
        }
        places: dict[Path, Tensor] = {**self._others, **(self._parcel.columns if self._parcel else {})}
        self.columns = map_paths(lambda path, _: places[path], tensors)

    def keep_to(self, addresses: set[int]) -> None:
        """The graph reads no memory but that at these addresses."""
        self._used = {path: place for path, place in self._others.items() if address_of(place) in addresses}

    @torch.no_grad()
    def fill(self, columns: Columns, only_used: bool = False) -> None:
        given = dict(leaves(columns))
        if self._parcel is not None:
            self._parcel.send(given)
        alike: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for path, place in (self._used if only_used else self._others).items():
            column = given[path]
            is_there = isinstance(column, Tensor) and not column.is_cpu
            alike[place.dtype].append((place, column if is_there else to_device(column, self._device)))
        for pairs in alike.values():  # one kernel copies all that have one dtype
            foreach("copy_", [place for place, _ in pairs], [column for _, column in pairs])
