"""A learning curve: what the seeds of a method say as a group, step by step."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.experiments.metrics import RETURN, series

_MOST_POINTS = 200


class Curve(NamedTuple):
    steps: np.ndarray
    middle: np.ndarray  # the interquartile mean over runs
    low: np.ndarray  # its 95% bootstrap interval
    high: np.ndarray
    runs: int


def curve(run_dirs: Sequence[Path], metric: str = RETURN) -> Curve | None:
    """None if no run logged it. A run that stopped early keeps its last value."""
    if not (logged := [each for run_dir in run_dirs if (each := series(run_dir, metric))]):
        return None
    steps = np.unique([step for each in logged for step in each])
    if len(steps) > _MOST_POINTS:
        steps = np.linspace(steps[0], steps[-1], _MOST_POINTS)
    values = np.array([np.interp(steps, list(each), list(each.values())) for each in logged]).T
    if len(logged) == 1:  # as at the end of every run, which should not wait for SciPy to load
        return Curve(steps, values[:, 0], values[:, 0], values[:, 0], 1)
    from treadle.experiments.estimates import interquartile_mean

    return Curve(steps, *interquartile_mean([values]), len(logged))


def curves(groups: Mapping[str, Sequence[Path]], metric: str = RETURN) -> dict[str, Curve | None]:
    return {label: curve(run_dirs, metric) for label, run_dirs in groups.items()}
