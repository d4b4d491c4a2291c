"""A function of columns, compiled for each form that is worth it. Compiled code is fixed to one set of shapes."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any
from zlib import crc32

from engine.compiler.compilers import Function, cuda_graph, native_program
from engine.data.columns import Columns, form_of, leaves, row_count
from engine.data.transfers import to_device, to_host
from policies.execution.compile_plan import UPDATE, CompilePlan

_MOST_SIZES, _MOST_FORMS = 8, 32


class Compiled:
    """`function(*static, columns)`, compiled where the plan allows it, checked against eager torch, and else eager.

    The function takes and gives columns of tensors. On a CPU this takes and gives arrays. On a device it gives
    tensors, which the next call may overwrite. Compiled and eager code round differently, so what decides between
    them is kept in the plan, and saved with it.

    Args:
        name: What the function is, such as "update", for messages and checkpoints. Each has its own in a plan.
        rows: The usual row count, which is compiled at once.
        patience: Any other row count is compiled once this many calls in a row have had it.
        stat_names: From the static arguments to the meaning of each entry of an output called `stats`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        plan: CompilePlan,
        name: str,
        *,
        rows: int | None = None,
        patience: int = 1,
        stat_names: Callable[..., Sequence[str]] | None = None,
    ) -> None:
        self._function, self._plan, self._name = function, plan, name
        self._rows, self._patience, self._stat_names = rows, patience, stat_names
        self._sizes = plan.sizes[name]
        self._programs: dict[Hashable, Function] = {}

    def __call__(self, columns: Columns, *static: Hashable) -> Columns:
        program = self.find(columns, *static)
        return self.eager(columns, *static) if program is None else program(columns)

    def find(
        self, columns: Columns, *static: Hashable, form: Hashable = None, variant: tuple[Hashable, ...] = ()
    ) -> Function | None:
        """The compiled program for such columns, or None if this call should run eagerly.

        A caller may give a `form` that is quicker to make than `form_of(columns)`, and tells as much. A `variant` is
        whatever else would change what the function does.
        """
        if not self._plan.allows(self._name):
            return None
        key = static + variant, form_of(columns) if form is None else form
        if key not in self._programs:
            if not self._is_worth_compiling(columns, static + variant):
                return None
            with self._plan.compiling(self._name):
                self._programs[key] = self._compile(columns, static)
        self._sizes.streak = 0
        return self._programs.get(key)

    def eager(self, columns: Columns, *static: Hashable) -> Columns:
        outputs = self._function(*static, to_device(columns, self._plan.device))
        return to_host(outputs) if self._plan.device.type == "cpu" else Columns(outputs)

    def _is_worth_compiling(self, columns: Columns, static: tuple[Hashable, ...]) -> bool:
        sizes, size = self._sizes, row_count(columns)
        varies = bool(sizes.compiled) or sizes.last not in (0, size)
        sizes.last, sizes.streak = size, sizes.streak + 1 if size == sizes.last else 1
        is_steady = sizes.streak >= self._patience or (self._plan.asked and not sizes.compiled)
        if (is_steady or size == self._rows) and len(sizes.compiled) < _MOST_SIZES:
            sizes.compiled.add(size)
        if size in sizes.compiled:
            checksum = _checksum(columns, static)
            if checksum in sizes.forms or len(sizes.forms) < _MOST_FORMS:
                sizes.forms.add(checksum)
                return True
        if varies and self._name == UPDATE:
            self._plan.say("gets batches of varying size, and runs the odd ones eagerly")
        return False

    def _compile(self, example: Columns, static: tuple[Hashable, ...]) -> Function:
        function, guard = partial(self._function, *static), partial(self._plan.compiling, self._name)
        if self._plan.uses_graphs:
            return cuda_graph(function, example, self._plan.device, guard)
        names = partial(self._stat_names, *static) if self._stat_names else list
        # An eager first call would be repeated after a resume, and round in another way, so that takes consent.
        program = native_program(function, example, guard, names, not self._plan.on_trial)
        self._plan.note_numbers(self._name, getattr(program, "numbers_read", set)())
        return program


def _checksum(columns: Columns, static: tuple[Hashable, ...]) -> int:
    """Of a form. Unlike its hash, it is the same in every process."""
    return crc32(repr((static, sorted((path, *each.shape) for path, each in leaves(columns)))).encode())


compiled = Compiled  # it reads as a function where one is wrapped
