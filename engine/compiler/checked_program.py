"""Compiled code that is held against eager torch: in its first calls, and then ever more rarely."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.compiler.compilers import Function, Guard, MismatchError, PythonStateError, next_check
from engine.compiler.native.program import Program
from engine.compiler.python_state import PythonState
from engine.data.batch import as_array, to_tensors
from engine.data.columns import Columns, leaves, map_columns
from engine.notices import log

_RELATIVE, _ABSOLUTE = 1e-3, 1e-6  # what rounding may do to a value
_SHARE_OF_STEP = 0.05  # and to the step of all the weights, since Adam makes a whole step of a gradient near 0
# Rounding can also tip a choice, such as an argmax. Shaking eager's inputs by this much then tips it too.
_SHAKE, _SHAKES = 1e-5, 16
_MANY_RECORDINGS = 8
_REBOUND = (
    "Compiled code is recorded again each time that one of its tensors gets other memory, as by `x.data = y`. "
    "That is slow, so change the tensor in place, with `copy_`."
)
_STEP = "the change of a weight"


class _Outcome(NamedTuple):
    outputs: Columns
    state: list[np.ndarray]  # of `Program.written`
    draws: Tensor


class CheckedProgram:
    """A `Program` that gives way to eager torch if the two would differ. That is raised within `guard()`.

    A check starts both from the same state and keeps the compiled result, so when it falls changes nothing.
    `stat_names` gives the meaning of each entry of an output called `stats`. With `retries`, a function that changes
    Python state in its first call is recorded again in its second.
    """

    def __init__(
        self,
        function: Function,
        example: Columns,
        guard: Guard,
        stat_names: Callable[[], Sequence[str]] = list,
        retries: bool = True,
    ) -> None:
        self._function, self._guard, self._stat_names = function, guard, stat_names
        self._python = PythonState(function)
        self.numbers_read = self._python.numbers_read
        self._calls, self._next_check = 0, 1
        self._program: Program | None = None
        self._tries_again = False
        self._recordings = 0
        try:
            self._program = self._compiled(example)
        except PythonStateError:  # it may only be filling a cache, so it gets one eager call to do that in
            if not retries:
                raise
            self._tries_again = True

    def __call__(self, columns: Columns) -> Columns:
        self._count_call(lambda: columns)
        if self._program is None:
            return self._eager(columns)
        if self._calls < self._next_check:
            return self._program(columns)
        self._next_check = next_check(self._calls)
        return self._checked(self._program, columns)

    @property
    def is_outdated(self) -> bool:
        return self._python.changed_since() is not None

    def vetted(self, example: Callable[[], Columns]) -> Program | None:
        """For a caller that runs the program itself, once: None if it may not. A check that is due leaves no trace."""
        self._count_call(example)
        if (program := self._program) is not None and (self._calls >= self._next_check or program.has_lost_weights):
            self._next_check = next_check(self._calls)
            program.follow_weights(columns := example())
            before = _outcome(program, Columns())
            self._checked(program, columns)
            _restore(program, before)
            self._python.undo()
        return self._program

    def _count_call(self, example: Callable[[], Columns]) -> None:
        if self._program is not None and (change := self._python.changed_since()):
            self._give_up(PythonStateError(change))
        self._calls += 1
        if self._tries_again and self._calls == 2:
            with self._guard():
                self._program = self._compiled(example())

    def _compiled(self, example: Columns) -> Program:
        return Program(self._recorded, example, follows_all=self._python.ran_users_code)

    def _recorded(self, columns: Columns) -> Any:
        """Recording changes no tensor, and what it changes in Python is put back."""
        self._recordings += 1
        if self._recordings == _MANY_RECORDINGS:  # it stays compiled, since a resumed run would count anew
            log.warning(_REBOUND)
        try:
            with self._python.watching():
                outputs = self._function(columns)
            if effect := self._python.side_effect():
                raise PythonStateError(effect)
        except BaseException:
            self._python.undo()
            raise
        return outputs

    def _eager(self, columns: Columns) -> Columns:
        outputs = self._function(map_columns(Tensor.clone, to_tensors(columns)))
        return map_columns(lambda output: as_array(output).copy(), outputs)

    def _checked(self, program: Program, columns: Columns) -> Columns:
        program.follow_weights(columns)
        before = _outcome(program, Columns())
        with self._python.watching():
            eager = _outcome(program, self._eager(columns))
        if effect := self._python.side_effect():
            self._give_up(PythonStateError(effect))
            return eager.outputs
        _restore(program, before)
        compiled = _outcome(program, program(columns))
        difference = self._difference(program, columns, before, eager, compiled)
        kept = compiled if difference is None else eager
        _restore(program, kept)
        if difference is not None:
            self._give_up(MismatchError(difference))
        return kept.outputs

    def _difference(
        self, program: Program, columns: Columns, before: _Outcome, eager: _Outcome, compiled: _Outcome
    ) -> str | None:
        if (form := _form(eager.outputs)) != _form(compiled.outputs):
            return f"eager torch now gives {form}, which the compiled code does not"
        wanted, got = (self._compared(program, before, each) for each in (eager, compiled))
        allowed = {name: _allowed(name, values, before, program) for name, values in wanted.items()}
        gaps = {name: gap for name in wanted if (gap := _distance(got[name], wanted[name])) > allowed[name]}
        rng = np.random.default_rng(0)
        for size in [0, *[_SHAKE] * _SHAKES]:
            if not gaps:
                return None
            shaken = self._compared(program, before, self._shaken(program, columns, before, size, rng))
            spreads = {name: _distance(shaken[name], wanted[name]) for name in gaps}
            if not size and any(spread > allowed[name] for name, spread in spreads.items()):
                break  # eager torch does not repeat itself, so it depends on something that cannot be seen
            gaps = {name: gap for name, gap in gaps.items() if gap > 4 * spreads[name]}
        for name in gaps:
            worst = np.nan_to_num(abs(got[name] - wanted[name]), nan=np.inf).argmax()
            values = f"{got[name][worst]:.6g}, where eager torch gave {wanted[name][worst]:.6g}"
            return f"in call {self._calls}, {name} was {values}"
        return None

    def _compared(self, program: Program, before: _Outcome, outcome: _Outcome) -> dict[str, np.ndarray]:
        """By name, the flat values that are judged together."""
        parts = {f"`{'.'.join(path)}`": values for path, values in leaves(outcome.outputs)}
        if names := self._stat_names():
            parts.update(zip((f"`{name}`" for name in names), parts.pop("`stats`"), strict=True))
        steps = []
        for index, (now, then) in enumerate(zip(outcome.state, before.state, strict=True)):
            if index in program.written_weights:
                steps.append(now - then)
            else:
                parts[f"buffer {index} of the network and its optimiser"] = now
        parts.update({_STEP: np.concatenate(steps)} if steps else {})
        return {
            name: np.ravel(part).astype(np.result_type(part, np.float32), copy=False) for name, part in parts.items()
        }

    def _shaken(
        self, program: Program, columns: Columns, before: _Outcome, size: float, rng: np.random.Generator
    ) -> _Outcome:
        def shake(values: np.ndarray) -> np.ndarray:
            factors = 1 + size * rng.standard_normal(values.shape)
            return np.asarray(values * factors, values.dtype) if values.dtype.kind == "f" else values

        _restore(program, before)
        weights = [(place, place.copy()) for place in (weight.detach().numpy() for weight in program.weights)]
        for place, values in weights:
            place[...] = shake(values)
        try:
            return _outcome(program, self._eager(map_columns(lambda column: shake(as_array(column)), columns)))
        finally:
            for place, values in weights:
                place[...] = values

    def _give_up(self, error: Exception) -> None:
        self._program = None
        with self._guard():
            raise error


def _outcome(program: Program, outputs: Columns) -> _Outcome:
    return _Outcome(outputs, list(map(copy, program.written)), torch.get_rng_state())


def _restore(program: Program, outcome: _Outcome) -> None:
    for place, values in zip(program.written, outcome.state, strict=True):
        place[...] = values
    torch.set_rng_state(outcome.draws)


def _form(outputs: Columns) -> dict[str, tuple[int, ...]]:
    return {".".join(path): values.shape for path, values in leaves(outputs)}


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    """Two NaNs agree, as do two infinities of one sign."""
    with np.errstate(all="ignore"):
        gap = float(np.linalg.norm(one - other))
        if not np.isfinite(gap):
            differs = (one != other) & ~(np.isnan(one) & np.isnan(other))
            gap = float(np.linalg.norm((one - other)[differs].astype(float)))
    return np.inf if np.isnan(gap) else gap


def _allowed(name: str, wanted: np.ndarray, before: _Outcome, program: Program) -> float:
    with np.errstate(all="ignore"):
        if not np.isfinite(size := float(np.linalg.norm(wanted))):
            size = float(np.linalg.norm(wanted[np.isfinite(wanted)].astype(float)))
    if name != _STEP:
        return _RELATIVE * size + _ABSOLUTE * wanted.size**0.5
    weights = [float(np.linalg.norm(before.state[index])) for index in program.written_weights]
    return _SHARE_OF_STEP * size + _ABSOLUTE * float(np.linalg.norm(weights))
