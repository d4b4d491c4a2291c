"""Capturing a graph in branches, so that kernels which do not depend on each other run at the same time.

The networks of RL are small, so most of their kernels leave the GPU nearly idle. A graph that is captured on one
stream still runs them one after another.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from engine.compiler.watch import Watch, address_of, tensors_in

STREAMS = 8
_MOST_BYTES = 1 << 29  # branches keep all that they make, and kernels that make more fill the GPU by themselves
_UNDECLARED_WRITES = ("batch_norm", "rnn")  # these change arguments without saying so


def can_branch(watched: Watch) -> bool:
    """A user's code may launch kernels of its own, which no branch would know to wait for."""
    return watched.is_built_in and watched.bytes_made <= _MOST_BYTES


@dataclass(frozen=True)
class Place:
    stream: int
    after: list[int]  # the earlier steps, on other streams, that it must wait for


class Schedule:
    """Gives each step a stream. Steps that share memory keep their order, unless both only read it."""

    def __init__(self, streams: int) -> None:
        self._writers: dict[int, int] = {}  # the latest step to write each piece of memory
        self._readers: dict[int, set[int]] = defaultdict(set)  # and those that have read it since
        self._done_by: list[int] = []  # for each step, a bit for itself and for each step that is sure to be over
        self._latest = [-1] * streams

    def place(self, reads: set[int], writes: set[int]) -> Place:
        """Where the next step goes. `add` must follow."""
        needed = {self._writers[memory] for memory in reads | writes if memory in self._writers}
        needed = needed.union(*(self._readers[memory] for memory in writes))
        over = 0
        for step in needed:
            over |= self._done_by[step]
        free = [stream for stream, step in enumerate(self._latest) if step < 0 or over >> step & 1]
        latest_of = self._latest.__getitem__
        stream = max(free, key=latest_of) if free else min(range(len(self._latest)), key=latest_of)
        over, after = self._done_by[latest_of(stream)] if latest_of(stream) >= 0 else 0, []
        for step in sorted(needed, reverse=True):
            if not over >> step & 1:
                over |= self._done_by[step]
                after.append(step)
        self._latest[stream] = len(self._done_by)
        self._done_by.append(over | 1 << len(self._done_by))
        return Place(stream, after)

    def add(self, reads: set[int], writes: set[int]) -> None:
        """What the step that was placed last has used. `writes` now includes the memory that it made."""
        step = len(self._done_by) - 1
        for memory in reads:
            self._readers[memory].add(step)
        for memory in writes:
            self._writers[memory], self._readers[memory] = step, set()


class Branches(Watch):
    """Enter it within a capture. It gives the kernels that a single stream would, and so the same bits."""

    def __init__(self, expected: Sequence[Hashable], device: torch.device) -> None:
        super().__init__(expected)
        self._gpu = torch.get_device_module(device)
        self._streams = [self._gpu.Stream(device) for _ in range(STREAMS)]
        self._schedule = Schedule(STREAMS)
        self._events: list[object] = []
        self._kept: list[UntypedStorage] = []  # or memory would be used again while another stream still reads it

    def __enter__(self) -> "Branches":
        for stream in self._streams:
            stream.wait_stream(self._gpu.current_stream())
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for stream in self._streams:
            self._gpu.current_stream().wait_stream(stream)
        self._kept, self._events = [], []

    def _run(self, operation: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        if operation.is_view:
            return operation(*args, **kwargs)
        reads, writes = _memory_of(given), _memory_of(_written(operation, args, kwargs))
        place = self._schedule.place(reads, writes)
        stream = self._streams[place.stream]
        for step in place.after:
            stream.wait_event(self._events[step])
        with self._gpu.stream(stream):
            result = operation(*args, **kwargs)
        self._events.append(stream.record_event())
        self._schedule.add(reads, writes | (_memory_of(result) - reads))
        self._kept += [tensor.untyped_storage() for tensor in tensors_in(result)]
        return result


def _written(operation: Any, args: Any, kwargs: Any) -> list[Any]:
    if operation.namespace != "aten" or any(word in operation.__name__ for word in _UNDECLARED_WRITES):
        return [args, kwargs]
    parameters = operation._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs
    return [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]


def _memory_of(tree: Any) -> set[int]:
    return {address_of(tensor) for tensor in tensors_in(tree) if tensor.numel() and not tensor.is_cpu}
