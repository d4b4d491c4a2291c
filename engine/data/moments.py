"""A running mean and variance."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def merged_moments(count: int, mean: np.ndarray, variance: np.ndarray, rows: np.ndarray) -> tuple[int, Any, Any]:
    """The count, mean and population variance of `count` earlier rows together with these (Chan 1979)."""
    if not len(rows):
        return count, mean, variance
    share = len(rows) / (count + len(rows))
    gap = rows.mean(axis=0, dtype=np.float64) - mean
    variance = (1 - share) * (variance + share * gap**2) + share * rows.var(axis=0, dtype=np.float64)
    return count + len(rows), mean + share * gap, variance


def deviation_of(variance: Any) -> Any:
    """The standard deviation of an array or tensor of variances, never 0."""
    return (variance + 1e-8) ** 0.5


class RunningMoments:
    """The mean and population variance of all rows seen, merged a batch at a time."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count = 0
        self.mean = np.zeros(shape)
        self.variance = np.ones(shape)

    @property
    def deviation(self) -> np.ndarray:
        return deviation_of(self.variance)

    def update(self, rows: np.ndarray) -> None:
        self.count, self.mean, self.variance = merged_moments(self.count, self.mean, self.variance, rows)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": np.array(self.mean), "variance": np.array(self.variance)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count, self.mean, self.variance = state["count"], np.array(state["mean"]), np.array(state["variance"])
