"""One value of a context field from those of several collectors in lockstep."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch

from engine.data.batch import Batch, make_batch, to_arrays
from engine.data.columns import Columns
from engine.errors import TreadleError

Join = Callable[[Sequence[np.ndarray]], np.ndarray]


def merge_field(name: str, values: Sequence[Any]) -> Any:
    """Fragments' columns go side by side. Batches, arrays and lists are joined end to end, and numbers averaged."""
    if len(values) == 1:
        return values[0]
    try:
        if name == "episodes":
            return make_batch(_merged([to_arrays(value) for value in values], _padded))
        return _merged(values, partial(np.concatenate, axis=1 if name == "trajectories" else 0))
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise TreadleError(
            f"The collectors' values of ctx.{name} cannot be joined: {error}. Give them one form, or send a list."
        ) from None


def _padded(episodes: Sequence[np.ndarray]) -> np.ndarray:
    longest = max(each.shape[1] for each in episodes)
    return np.concatenate(
        [np.pad(each, [(0, 0), (0, longest - each.shape[1]), *[(0, 0)] * (each.ndim - 2)]) for each in episodes]
    )


def _merged(values: Sequence[Any], join: Join) -> Any:
    first = values[0]
    if isinstance(first, Batch):
        return make_batch(_merged([to_arrays(value) for value in values], join))
    if isinstance(first, dict):
        if odd := [key for value in values for key in first.keys() ^ value.keys()]:
            raise ValueError(f"only some of them have {odd[0]!r}")
        merged = {key: _merged([value[key] for value in values], join) for key in first}
        return Columns(merged) if isinstance(first, Columns) else merged
    if isinstance(first, list):
        return [item for value in values for item in value]
    if isinstance(first, np.ndarray):
        return join(values) if first.ndim else np.mean(values)
    if isinstance(first, torch.Tensor):
        return torch.cat(list(values)) if first.ndim else torch.stack(list(values)).float().mean()
    if all(value == first for value in values):
        return first
    if type(first) not in (int, float):
        raise ValueError(f"they are {list(values)}")
    return fmean(values)
