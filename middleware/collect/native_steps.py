"""The steps of a tensor environment and its policy, as one loop in native code."""

from __future__ import annotations

from functools import partial
from inspect import isfunction
from typing import TYPE_CHECKING

import numpy as np

from engine.compiler.compilers import Function, Guard, native_scan
from engine.compiler.slots import Slot, attribute_slot, attributes_among
from engine.compiler.user_code import is_users, names_in
from engine.data.columns import Columns
from engine.devices import seeded_draws
from engine.envs.tensor.contract import TensorEnv
from engine.envs.tensor.copies import TensorCopies
from engine.seeding import derive_seed
from policies.execution.compile_plan import ROLLOUT, CompilePlan

if TYPE_CHECKING:
    from engine.compiler.native.repeating import Loop
    from engine.compiler.scan import Scan

_MANY_COMPILATIONS = 8
_ROWS_DRAWN_AT_ONCE = 1024  # for a short fragment, seeding torch would take longer than the steps do


class NativeSteps:
    """Runs `turn` so many `times`. It takes `carried` and a row of `each`, and gives the next `carried` and a `row`."""

    def __init__(self, turn: Function, times: int, copies: TensorCopies, plan: CompilePlan) -> None:
        self._turn, self._times, self._copies, self._plan = turn, times, copies, plan
        self._scan: Scan | None = None
        self._settings = _read_by_treadle(copies.env)
        self._calls, self._compilations = copies.calls, 0
        self._fragments_at_once = max(1, _ROWS_DRAWN_AT_ONCE // (times * copies.num_envs))
        self._draws: list[np.ndarray] = []
        self._drawn_for: tuple[Loop, int] | None = None

    def __call__(self, given: Columns) -> Columns | None:
        """The last `carried`, and each `row` along a first axis. None if eager torch must take these steps."""
        if (loop := self._loop_for(given)) is None:
            return None
        block, place = divmod(self._copies.next_seed(), self._fragments_at_once)
        if self._drawn_for != (loop, block):
            with seeded_draws(derive_seed(block, ROLLOUT), self._copies.device):
                self._draws, self._drawn_for = loop.draw(self._fragments_at_once), (loop, block)
            if loop.left_to_torch:
                names = ", ".join(sorted({str(operation) for operation in loop.left_to_torch}))
                self._plan.say(f"goes back to Python for {names} in each step of {self._copies.name}, which is slower")
        draws = [each[place] for each in self._draws]
        if not loop.left_to_torch:
            return loop(given, draws)
        with self._copies.stepping():  # those may draw too
            return loop(given, draws)

    def _loop_for(self, given: Columns) -> Loop | None:
        plan, guard = self._plan, partial(self._plan.compiling, ROLLOUT)
        if not plan.allows(ROLLOUT):
            return None
        if self._calls != self._copies.calls:  # a method may have changed a number that is in the compiled code
            self._calls = self._copies.calls
            self._scan = None if self._scan is None or self._scan.is_outdated else self._scan
        if any(map(Slot.has_changed, self._settings)):
            self._scan, self._settings = None, _read_by_treadle(self._copies.env)
        if self._scan is None:
            with guard():
                self._scan = self._compiled(given, guard)
        return None if self._scan is None else self._scan.loop_for(given)

    def _compiled(self, given: Columns, guard: Guard) -> Scan:
        scan = native_scan(self._turn, given, self._times, guard)
        if self._copies.calls:
            self._plan.forget_numbers(ROLLOUT)
        self._plan.note_numbers(ROLLOUT, scan.numbers_read())
        self._compilations += 1
        if self._compilations == _MANY_COMPILATIONS:
            self._plan.warn(
                f"compiles its rollout again each time that a method changes an attribute of {self._copies.name}, "
                "which is slow. Keep the value in a tensor, and change that in place, with `fill_` or `copy_`"
            )
        return scan


def _read_by_treadle(env: TensorEnv) -> list[Slot]:
    """The time limit, and the attributes that a bundled environment names. The compiler watches only a user's code."""
    members = (each for kind in type(env).__mro__ if not is_users(kind.__module__) for each in vars(kind).values())
    names = {"max_episode_steps"}.union(*(names_in(each.__code__) for each in members if isfunction(each)))
    slots = [attribute_slot(name, env, name) for name in attributes_among(names, env)]
    for slot in slots:
        slot.value = slot.read()
    return slots
