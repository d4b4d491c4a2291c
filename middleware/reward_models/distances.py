"""Distances between rows, on the host or on a device."""

import numpy as np
import torch
from torch import Tensor


def squared_distances(others: np.ndarray, point: np.ndarray) -> np.ndarray:
    return np.square(others - point).sum(1)


def distances_between(points: Tensor, others: Tensor) -> Tensor:
    """[points, others]. They are from differences, since the quicker form by products loses the small ones."""
    if points.is_cpu:  # NumPy is quicker
        return torch.from_numpy(np.sqrt([squared_distances(others.numpy(), point) for point in points.numpy()]))
    return torch.cdist(points, others, compute_mode="donot_use_mm_for_euclid_dist")


def nearest_earlier(rows: Tensor, first: int, count: int, reach: int) -> Tensor:
    """For each row from `first` on, the numbers of the `count` nearest of the `reach` before it; -1 for any lacking."""
    numbers = torch.arange(len(rows), device=rows.device)
    age = numbers[first:, None] - numbers
    distances = distances_between(rows[first:], rows).where((age > 0) & (age <= reach), torch.inf)
    found = distances.topk(min(count, len(rows)), largest=False)
    return torch.nn.functional.pad(
        found.indices.where(found.values < torch.inf, -1), (0, max(count - len(rows), 0)), value=-1
    )
