"""A batch seen one transition at a time, as DI-engine's reward models and HER models are written. This is slow."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from operator import index
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data.batch import Batch, make_batch, to_tensors
from engine.data.columns import Columns, form_of, map_columns, row_count, select
from engine.errors import TreadleError


def transitions_of(batch: Any) -> list[Columns]:
    """A dict for each row, in DI-engine's form: `reward` has one axis, and `done` marks any end of an episode."""
    columns = Columns(to_tensors(batch))
    columns["reward"] = columns["reward"][:, None]
    if "terminated" in columns and "truncated" in columns:
        columns.setdefault("done", columns["terminated"] | columns["truncated"])
    return [select(columns, row) for row in range(row_count(columns))]


def column_of(transitions: Sequence[Any], name: str, like: Any, whose: str) -> Any:
    """The transitions' values of `name`, joined, with the shapes and dtypes of the column `like`."""

    def joined(model: Tensor, *values: Any) -> Tensor:
        return torch.stack([torch.as_tensor(value).detach().to(model).reshape(model.shape[1:]) for value in values])

    try:
        return map_columns(joined, like, *(transition[name] for transition in transitions))
    except (LookupError, TypeError, RuntimeError, ValueError) as error:
        form = form_of(select(like, 0))
        raise TreadleError(f"{whose} should give each transition a `{name}` like {form} ({error}).") from None


def took_a_name_for_a_transition(error: Exception) -> bool:
    """Whether this is what `for item in batch: item["reward"]` raises. A loop over a batch gives its columns' names."""
    return isinstance(error, TypeError | AttributeError) and "'str'" in str(error)


class Rows(Batch):
    """A batch whose `len` is its number of rows, and in which `rows[i][name] = value` reaches the column."""

    @classmethod
    def of(cls, batch: Batch) -> "Rows":
        return cls(batch._detach())

    def __len__(self) -> int:
        return row_count(to_tensors(self))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | np.integer) and not isinstance(key, bool):
            return _Row(make_batch(select(to_tensors(self), index(key)))._detach())
        return super().__getitem__(key)

    def __deepcopy__(self, memo: Any) -> "Rows":
        return Rows.of(make_batch(deepcopy(to_tensors(self))))


class _Row(Batch):
    """Its tensors are views of a batch's columns, and assigning to one writes there."""

    def __setitem__(self, key: Any, value: Any) -> None:
        place = self[key] if isinstance(key, str) and key in self else None
        if not isinstance(place, Tensor):
            super().__setitem__(key, value)
        elif value is not place:
            place.copy_(torch.as_tensor(value).detach().reshape(place.shape))

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def are_transitions(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping | Batch)
