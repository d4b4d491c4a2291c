"""A function of one step, compiled into a loop over many steps, and held against eager torch."""

from engine.compiler.checked_program import CheckedProgram
from engine.compiler.compilers import Function, Guard
from engine.compiler.native.repeating import Loop
from engine.data.columns import Columns, select


class Scan:
    """`function` is as a `Loop` describes. What goes wrong is raised within `guard()`.

    Rounding grows from step to step, so a check is of one step alone: the first of a call.
    """

    def __init__(self, function: Function, columns: Columns, times: int, guard: Guard) -> None:
        # An eager first call would draw other numbers, and so would the first after a resume.
        self._checked = CheckedProgram(function, _first_turn(columns), guard, retries=False)
        self._times, self._guard = times, guard
        self.numbers_read = self._checked.numbers_read
        self._loop: Loop | None = None

    @property
    def is_outdated(self) -> bool:
        """Whether Python state that the function reads has changed."""
        return self._checked.is_outdated

    def loop_for(self, columns: Columns) -> Loop | None:
        """What to call once with these columns. None if eager torch must do the work."""
        program = self._checked.vetted(lambda: _first_turn(columns))
        if program is not None and (self._loop is None or self._loop.steps is not program.steps):
            self._loop = None
            with self._guard():
                self._loop = Loop(program, columns, self._times)
        return None if program is None else self._loop


def _first_turn(columns: Columns) -> Columns:
    return Columns(columns, each=select(columns["each"], 0))
