"""How much each process does, and how long it waits."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter


@dataclass(frozen=True)
class Activity:
    seconds: float = 0.0
    waited: float = 0.0
    steps: int = 0  # taken by a collector or evaluator, or taken in by a learner
    updates: int = 0

    def __add__(self, other: "Activity") -> "Activity":
        return Activity(*[own + more for own, more in zip(vars(self).values(), vars(other).values(), strict=True)])

    def rates(self) -> dict[str, float]:
        if not self.seconds:
            return {}
        rates = {"steps_per_second": self.steps / self.seconds, "waiting": self.waited / self.seconds}
        return {**rates, "updates_per_second": self.updates / self.seconds} if self.updates else rates


class Meter:
    """Measures this process."""

    def __init__(self) -> None:
        self.steps = self.updates = 0
        self._since, self._waited = perf_counter(), 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self._waited += perf_counter() - start

    def read(self) -> Activity:
        """What happened since the last reading."""
        now = perf_counter()
        activity = Activity(now - self._since, self._waited, self.steps, self.updates)
        self._since, self._waited, self.steps, self.updates = now, 0.0, 0, 0
        return activity
