"""When a teacher is asked, and about how many pairs."""

import math
from typing import NamedTuple, Self

from middleware.reward_models.settings import PreferenceSettings


class Rounds(NamedTuple):
    """They go on once the labels are spent, with nothing more to ask."""

    start: int  # the step of the first
    apart: int
    asked_before: int
    labels: int
    round_labels: int
    round_steps: int | None

    @classmethod
    def planned(cls, settings: PreferenceSettings, env_steps: int, env_step: int = 0, asked: int = 0) -> Self:
        """For the rest of a run that has come so far. By default they take half of it."""
        start = max(env_steps // 10 if settings.exploration_steps is None else settings.exploration_steps, env_step)
        count = math.ceil(max(settings.labels - asked, 1) / settings.round_labels)
        apart = settings.round_steps or max((env_steps - start) // (2 * count), 1)
        return cls(start, apart, asked, settings.labels, settings.round_labels, settings.round_steps)

    def follows(self, settings: PreferenceSettings) -> bool:
        return all(getattr(self, key) == getattr(settings, key) for key in ("labels", "round_labels", "round_steps"))

    def due_by(self, env_step: int) -> int:
        return max((env_step - self.start) // self.apart + 1, 0)

    def pairs_after(self, rounds: int) -> int:
        return min(self.asked_before + rounds * self.round_labels, self.labels)
