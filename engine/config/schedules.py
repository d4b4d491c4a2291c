"""Values that change with the number of environment steps."""

from bisect import bisect_right
from collections.abc import Sequence

Schedule = float | Sequence[Sequence[float]]


def value_at(schedule: Schedule, env_step: int) -> float:
    """A constant, or the line through `[step, value]` points, flat past the ends."""
    if isinstance(schedule, int | float):
        return float(schedule)
    after = bisect_right([point[0] for point in schedule], env_step)
    if after in (0, len(schedule)):
        return float(schedule[max(after - 1, 0)][1])
    (start, first), (end, last) = schedule[after - 1], schedule[after]
    return first + (last - first) * (env_step - start) / (end - start)
