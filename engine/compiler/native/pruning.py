"""Leaving out the steps whose results nothing reads, or an earlier step has already made."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from engine.compiler.native.steps import Assignment, Buffer, Kernel, Step, TorchCall, View


def pruned(steps: Sequence[Step], inputs: Collection[Buffer], outputs: Collection[Buffer]) -> list[Step]:
    return _needed(steps if _share_memory(steps) else [*_reading_the_first(steps, inputs)], outputs)


def _share_memory(steps: Sequence[Step]) -> bool:
    """Two tensors from one NumPy array do, and then a write to one changes the other unseen."""
    storages = [buffer.storage for buffer in {view.buffer for step in steps for view in step.views} if buffer.lasting]
    spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages)
    return any(start < end for (_, end), (start, _) in pairwise(spans))


def _reading_the_first(steps: Sequence[Step], inputs: Collection[Buffer]) -> Iterator[Step]:
    """Where two buffers come to hold the same for good, the readers of the second read the first."""
    contents = _Contents(inputs)
    last_write = {view.buffer: step for step in steps for view in step.writes}
    first_with: dict[Hashable, Buffer] = {}
    stand_in: dict[Buffer, Buffer] = {}
    for step in steps:
        contents.follow(step)
        reads = [view._replace(buffer=stand_in.get(view.buffer, view.buffer)) for view in step.reads]
        yield step if reads == step.reads else replace(step, reads=reads)
        for buffer in (view.buffer for view in step.writes if step.reads):  # a constant costs less than its load
            if last_write[buffer] is step:
                stand_in[buffer] = first_with.setdefault(contents.of(buffer), buffer)


class _Contents:
    """Value numbering: buffers get the same number if the same steps have filled them from the same contents."""

    def __init__(self, inputs: Collection[Buffer]) -> None:
        self._inputs = inputs
        self._present: dict[Buffer, int] = {}
        self._numbers: dict[Hashable, int] = {}

    def of(self, buffer: Buffer) -> Hashable:
        """What a weight or an input starts with is like nothing else, so it gets no stand-in and is none."""
        if buffer in self._present:
            return self._present[buffer]
        return buffer if buffer.lasting or buffer in self._inputs else ("empty", buffer.storage.nbytes())

    def follow(self, step: Step) -> None:
        work = _work(step), *map(self._seen_through, step.views)
        for place, view in enumerate(step.writes):
            self._present[view.buffer] = self._numbers.setdefault((place, work), len(self._numbers))

    def _seen_through(self, view: View) -> Hashable:
        return self.of(view.buffer), *view[1:]


def _work(step: Step) -> Hashable:
    """A call of torch is like no other, since it may draw random numbers."""
    if isinstance(step, Assignment):
        return step.code, step.combine, step.alone
    return step.source if isinstance(step, Kernel) else step


def _needed(steps: Sequence[Step], outputs: Collection[Buffer]) -> list[Step]:
    live, kept = set(outputs), []
    for step in reversed(steps):
        is_needed = step.is_needed if isinstance(step, TorchCall) else not step.writes  # a check writes nothing
        if is_needed or any(view.buffer.lasting or view.buffer in live for view in step.writes):
            live.update(view.buffer for view in step.reads)
            kept.append(step)
    return kept[::-1]
