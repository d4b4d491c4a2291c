"""When to measure. That depends on neither the clock nor run.env_steps, so a resumed run logs the same numbers."""

from collections.abc import Mapping

# A measurement costs as much as dozens of compiled updates, so the gaps grow with the run.
_FIRST_STEP, _LEAST_STEPS, _GROWTH = 1_000, 2_000, 0.3
_MOST_UPDATES = 10_000  # after which it is cheap, whatever the steps
_CHEAP_STEPS, _UPDATES_INSTEAD = 100_000, 1_000  # where steps cost next to nothing, a gap also holds one of these


class Cadence:
    def __init__(self, has_cheap_steps: bool) -> None:
        self._has_cheap_steps = has_cheap_steps
        self.note(0, 0)

    def is_due(self, step: int, update: int) -> bool:
        if step < self._next_step:
            return update - self._update >= _MOST_UPDATES
        if self._has_cheap_steps and self._step:
            return step - self._step >= _CHEAP_STEPS or update - self._update >= _UPDATES_INSTEAD
        return True

    def note(self, step: int, update: int) -> None:
        """The latest measurement was at these counts."""
        self._step, self._update = step, update
        self._next_step = step + max(_LEAST_STEPS, round(_GROWTH * step)) if step else _FIRST_STEP

    def state_dict(self) -> dict[str, int]:
        return {"step": self._step, "update": self._update}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.note(state["step"], state["update"])
