"""A running mean and variance."""

from collections.abc import Mapping
from typing import Any

import numpy as np


class RunningMoments:
    """The mean and population variance of all rows seen, merged a batch at a time (Chan 1979)."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count = 0
        self.mean = np.zeros(shape)
        self.variance = np.ones(shape)

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self.variance + 1e-8)

    def update(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        self.count += len(rows)
        share = len(rows) / self.count
        gap = rows.mean(axis=0, dtype=np.float64) - self.mean
        self.mean = self.mean + share * gap
        self.variance = (1 - share) * (self.variance + share * gap**2) + share * rows.var(axis=0, dtype=np.float64)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": np.array(self.mean), "variance": np.array(self.variance)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count, self.mean, self.variance = state["count"], np.array(state["mean"]), np.array(state["variance"])
