"""A running mean and variance. They are kept on the host in float64, which not every device has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from engine.data.batch import as_array
from engine.data.columns import Columns
from engine.data.transfers import is_on_device, to_device, to_host
from engine.devices import widest_float


def moments_of(rows: Any, valid: Any = None) -> Columns:
    """The `count`, `mean` and population `variance` of the rows, or of those that a mask over the first axes picks.

    They lie where the rows do, and finding them there waits for nothing.
    """
    if not is_on_device(rows):
        return _moments_on_host(as_array(rows), None if valid is None else as_array(valid))
    valid = (
        torch.ones(len(rows), dtype=torch.bool, device=rows.device) if valid is None else to_device(valid, rows.device)
    )
    rows = rows.flatten(0, valid.ndim - 1).to(widest_float(rows.device))
    count, valid = valid.sum(), valid.reshape(len(rows), *[1] * (rows.ndim - 1))
    mean = rows.where(valid, 0).sum(0) / count
    return Columns(count=count, mean=mean, variance=(rows - mean).where(valid, 0).square().sum(0) / count)


def _moments_on_host(rows: np.ndarray, valid: np.ndarray | None) -> Columns:
    if valid is not None:
        rows = rows[valid] if 0 in valid.tobytes() else rows.reshape(valid.size, *rows.shape[valid.ndim :])
    if not (count := len(rows)):
        return Columns(count=0)
    values = np.array(rows.T, np.float64, order="C")  # NumPy is slow to sum down the columns of a narrow array
    mean = values.sum(-1, keepdims=True) / count
    values -= mean
    return Columns(count=count, mean=mean[..., 0].T, variance=(np.square(values, out=values).sum(-1) / count).T)


def merged_moments(count: int, mean: np.ndarray, variance: np.ndarray, more: Columns) -> tuple[int, Any, Any]:
    """The count, mean and variance of `count` earlier rows together with the `moments_of` more (Chan 1979)."""
    if not (added := int(more["count"])):
        return count, mean, variance
    share, gap = added / (count + added), more["mean"] - mean
    return count + added, mean + share * gap, (1 - share) * (variance + share * gap**2) + share * more["variance"]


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

    def update(self, rows: Any) -> None:
        self.merge(to_host(moments_of(rows)) if is_on_device(rows) else moments_of(rows))

    def merge(self, more: Columns) -> None:
        """Count the rows that these are the `moments_of`. They must be on the host."""
        self.count, self.mean, self.variance = merged_moments(self.count, self.mean, self.variance, more)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": np.array(self.mean), "variance": np.array(self.variance)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count, self.mean, self.variance = state["count"], np.array(state["mean"]), np.array(state["variance"])
