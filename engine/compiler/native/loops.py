"""Fusing assignments into loops, so that a value passes from one to the next in a register."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from engine.compiler.native.operations import SUM
from engine.compiler.native.steps import C_TYPES, Assignment, Buffer, Kernel, Step, View

_SHORTEST_VECTOR_SUM = 16
_LONGEST_UNROLLED = 4  # the compiler would spend seconds on shuffling longer rows into lanes


@dataclass(eq=False)
class _Loop(Step):
    assignments: list[Assignment] = field(default_factory=list)

    def accepts(self, earlier: Assignment) -> bool:
        """Whether each index can be carried through both in turn: what one writes, the other meets just there."""
        if earlier.alone or self.assignments[0].alone or earlier.writes[0].shape != self.writes[0].shape:
            return False
        pairs = [(a, b) for a in earlier.writes for b in self.views] + [
            (a, b) for a in earlier.reads for b in self.writes
        ]
        return all(a == b and 0 not in a.strides for a, b in pairs if a.buffer is b.buffer)

    def put_first(self, assignment: Assignment) -> None:
        self.assignments.insert(0, assignment)
        self.reads, self.writes = [*assignment.reads, *self.reads], [*assignment.writes, *self.writes]


def fused(steps: Sequence[Step], outputs: Collection[Buffer]) -> list[Step]:
    """The same work with no assignments left: each has joined the loop of the first step that needs it, if it could."""
    later: list[Step] = []  # from the last to the first
    read_by: dict[Buffer, int] = {}
    written_by: dict[Buffer, int] = {}
    for step in reversed(steps):
        needs = [written_by.get(view.buffer, -1) for view in step.views]
        place = max(needs + [read_by.get(view.buffer, -1) for view in step.writes])
        loop = later[place] if place >= 0 else None
        if isinstance(step, Assignment) and isinstance(loop, _Loop) and loop.accepts(step):
            loop.put_first(step)
        else:
            place = len(later)
            later.append(_Loop(step.reads, step.writes, [step]) if isinstance(step, Assignment) else step)
        for places, views in ((read_by, step.reads), (written_by, step.writes)):
            places.update({view.buffer: max(place, places.get(view.buffer, -1)) for view in views})
    users = Counter(buffer for step in later for buffer in {view.buffer for view in step.views})
    stored = {buffer for buffer, count in users.items() if count > 1 or buffer.lasting or buffer in outputs}
    return [_Source(step, stored).kernel() if isinstance(step, _Loop) else step for step in reversed(later)]


def _axes(views: Sequence[View]) -> list[tuple[int, int]]:
    """Each loop's length and the axis whose strides it follows, outermost first. Contiguous axes merge."""
    shape, loops = views[0].shape, list[tuple[int, int]]()
    for axis in sorted(range(len(shape)), key=lambda axis: -sum(view.strides[axis] for view in views)):
        length = shape[axis]
        if loops and all(view.strides[loops[-1][1]] == view.strides[axis] * length for view in views):
            length *= loops.pop()[0]
        loops.append((length, axis))
    return loops


class _Source:
    def __init__(self, loop: _Loop, stored: Collection[Buffer]) -> None:
        self._loop, self._stored, self._axes = loop, stored, _axes(loop.views)
        self._pointers: dict[tuple[Buffer, torch.dtype], View] = {}
        self._held: dict[View, str] = {}
        self._unsaved: dict[View, None] = {}
        self._sums: dict[View, str | None] = {}  # totals of the innermost loop, with how each is combined
        self._before: list[str] = []
        self._body: list[str] = []

    def kernel(self) -> Kernel:
        for assignment in self._loop.assignments:
            self._write(assignment)
        saves = {view: f"{self._element(view)} = {self._held[view]};" for view in self._unsaved}
        inner = self._body + [line for view, line in saves.items() if view not in self._sums]
        heads = [f"for (long i{at} = 0; i{at} < {length}; i{at}++) {{" for at, (length, _) in enumerate(self._axes)]
        after = [saves[view] for view in self._sums]
        lines = [*heads[:-1], *self._before, *self._pragma(), *(heads[-1:] or "{"), *inner, "}", *after]
        return Kernel([], list(self._pointers.values()), "\n".join([*lines, *"}" * len(heads[:-1])]))

    def _write(self, assignment: Assignment) -> None:
        out, name = assignment.writes[0], f"v{len(self._body)}"
        kind = C_TYPES[out.dtype]
        operands = map(self._element, assignment.reads) if assignment.alone else self._values(assignment.reads)
        value = f"({kind})({assignment.code.format(*operands)})"
        if assignment.combine and not out.strides[self._axes[-1][1]]:
            name, self._sums[out] = f"total{len(self._sums)}", assignment.combine
            is_flag = out.dtype is torch.bool and assignment.combine is not SUM  # only as a byte does it use the lanes
            kind, value = ("unsigned char", f"(unsigned char){value}") if is_flag else (kind, value)
            self._before.append(f"{kind} {name} = {self._element(out)};")
            self._body.append(f"{name} = {assignment.combine.format(name, value)};")
        else:
            value = assignment.combine.format(f"({kind}){self._element(out)}", value) if assignment.combine else value
            self._body.append(f"const {kind} {name} = {value};")
        self._held[out] = name
        if out.buffer in self._stored or assignment.combine:
            self._unsaved[out] = None

    def _values(self, views: Iterable[View]) -> list[str]:
        return [self._held.get(view) or self._loaded(view) for view in views]

    def _loaded(self, view: View) -> str:
        """A value that the innermost loop keeps is loaded before it. Under a condition, it would bar the lanes."""
        if not self._axes or view.strides[self._axes[-1][1]] or any(view.buffer is w.buffer for w in self._loop.writes):
            return self._element(view)
        self._held[view] = name = f"kept{len(self._before)}"
        self._before.append(f"const {C_TYPES[view.dtype]} {name} = {self._element(view)};")
        return name

    def _element(self, view: View) -> str:
        """Offsets count from the first view of the buffer, so that loops that differ only in place share a kernel."""
        first = self._pointers.setdefault((view.buffer, view.dtype), view)
        terms = [f"i{at} * {view.strides[axis]}" for at, (_, axis) in enumerate(self._axes) if view.strides[axis]]
        index = " + ".join([str(view.offset - first.offset), *terms])
        return f"p{list(self._pointers.values()).index(first)}[{index}]"

    def _pragma(self) -> list[str]:
        length = self._axes[-1][0] if self._axes else 1
        plain = all(how is SUM and view.dtype is not torch.bool for view, how in self._sums.items())
        if self._sums and plain and length >= _SHORTEST_VECTOR_SUM:  # leave to reorder it, and so to use the lanes
            return [f"#pragma omp simd reduction(+ : {', '.join(self._held[view] for view in self._sums)})"]
        return ["ROLLED"] * (length > _LONGEST_UNROLLED)
