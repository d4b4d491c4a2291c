"""A program that runs over and over in native code, each time on what the time before it left."""

import numpy as np

from engine.compiler.native.draws import drawn_at_once, filled_by
from engine.compiler.native.program import Move, Program, fill
from engine.compiler.native.steps import Step, TorchCall
from engine.data.columns import Columns, form_of, leaves, map_columns, nest


class Loop:
    """The program takes `carried`, a row of `each`, and anything fixed. It gives the next `carried`, and a `row`."""

    def __init__(self, program: Program, example: Columns, times: int) -> None:
        self.steps, self._times = program.steps, times  # the steps are new if the program compiles again
        carried = {path: np.array(each, order="C") for path, each in leaves(example["carried"], ("carried",))}
        if form_of(nest(carried.items()).carried) != form_of(program.outputs["carried"]):
            raise ValueError("what it carries from one step to the next changes its shape or its dtype")
        given = {path: self._room(place, path[0] == "each") for path, place in program.inputs} | carried
        made = {path: self._room(place, True) for path, place in leaves(program.outputs)} | carried
        self._given, self._made = list(given.items()), nest(made.items())
        fills = {step: view for step in self.steps if isinstance(step, TorchCall) and (view := filled_by(step))}
        self._draws = [(step, view, self._room(program.array(view), True)) for step, view in fills.items()]
        drawn: dict[Step, Move] = {step: Move(program.array(view), room) for step, view, room in self._draws}
        steps = [drawn.get(step, step) for step in self.steps]
        self.left_to_torch = [step.operation for step in steps if isinstance(step, TorchCall)]
        inward = [Move(place, given[path]) for path, place in program.inputs]
        outward = [Move(made[path], place) for path, place in leaves(program.outputs)]
        self._parts = program.parts([*inward, *steps, *outward])

    def draw(self, calls: int) -> list[np.ndarray]:
        """The random numbers of so many calls, from torch's generator. Each array has a row for each call."""
        arrays = (drawn_at_once(step, view, calls * self._times).numpy() for step, view, _ in self._draws)
        return [each.reshape(calls, self._times, *each.shape[1:]) for each in arrays]

    def __call__(self, columns: Columns, draws: list[np.ndarray]) -> Columns:
        """The last `carried`, and as `row` the columns of every turn, with time as their first axis."""
        fill(self._given, columns)
        for (_, _, room), values in zip(self._draws, draws, strict=True):
            room[...] = values
        turns = self._times if len(self._parts) == 1 else 1  # between the parts there is a call of torch
        for first in range(0, self._times, turns):
            for run in self._parts:
                run(first, first + turns)
        return map_columns(np.ndarray.copy, self._made)

    def _room(self, place: np.ndarray, for_each_turn: bool) -> np.ndarray:
        return np.empty((self._times, *place.shape) if for_each_turn else place.shape, place.dtype)
