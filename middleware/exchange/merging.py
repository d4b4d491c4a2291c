"""One value of a context field from those of several collectors in lockstep."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from engine.data.batch import Batch, make_batch, to_arrays
from engine.data.columns import map_columns
from engine.errors import TreadleError


def merge_field(name: str, values: Sequence[Any]) -> Any:
    """Fragments' columns go side by side. Batches, arrays and lists are joined end to end, and numbers averaged."""
    if len(values) == 1:
        return values[0]
    try:
        if name == "trajectories":
            return map_columns(lambda *parts: np.concatenate(parts, axis=1), *values)
        if name == "episodes":
            return make_batch(map_columns(lambda *parts: _padded(parts), *map(to_arrays, values)))
        return _merged(values)
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise TreadleError(
            f"The collectors' values of ctx.{name} cannot be joined: {error}. Give them one form, or send a list."
        ) from None


def _padded(episodes: Sequence[np.ndarray]) -> np.ndarray:
    longest = max(each.shape[1] for each in episodes)
    return np.concatenate(
        [np.pad(each, [(0, 0), (0, longest - each.shape[1]), *[(0, 0)] * (each.ndim - 2)]) for each in episodes]
    )


def _merged(values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, Batch):
        return make_batch(_merged([to_arrays(value) for value in values]))
    if isinstance(first, dict):
        return {key: _merged([value[key] for value in values]) for value in values for key in value}
    if isinstance(first, list):
        return [item for value in values for item in value]
    if isinstance(first, np.ndarray):
        return np.concatenate(values) if first.ndim else np.mean(values)
    if isinstance(first, torch.Tensor):
        return torch.cat(list(values)) if first.ndim else torch.stack(list(values)).float().mean()
    if all(value == first for value in values):
        return first
    if type(first) not in (int, float):
        raise ValueError(f"they are {list(values)}")
    return fmean(values)
