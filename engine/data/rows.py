"""A batch seen one transition at a time, as DI-engine's reward models and HER models are written. This is slow."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data.batch import Batch, make_batch, to_tensors
from engine.data.columns import Columns, form_of, map_columns, row_count, select
from engine.errors import TreadleError


def transitions_of(batch: Any) -> list[Columns]:
    """A dict for each row, in DI-engine's form: `reward` has one axis, and `done` says whether it has terminated."""
    columns = Columns(to_tensors(batch))
    columns.update(reward=columns["reward"][:, None], done=columns["terminated"])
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


class Rows(Batch):
    """A batch that is also a sequence of its rows. Assigning to a row's `reward` changes the column."""

    @classmethod
    def of(cls, batch: Batch) -> "Rows":
        return cls(batch._detach())

    @staticmethod
    def was_looped_over(rows: "Rows") -> bool:
        return "looped" in _notes(rows)

    def __len__(self) -> int:
        return row_count(to_tensors(self))

    def __iter__(self) -> Iterator["_Row"]:
        """As in DI-engine, each `reward` has one axis."""
        notes = _notes(self)
        if "looped" not in notes:
            columns = Columns(to_tensors(self))
            columns["reward"] = columns["reward"][:, None]
            notes["looped"] = [_Row(columns, row) for row in range(len(self))]
        return iter(notes["looped"])

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, int | np.integer) or isinstance(key, bool):
            return super().__getitem__(key)
        notes, row = _notes(self), range(len(self))[key]
        if row not in notes:
            notes[row] = _Row(to_tensors(self), row)
        return notes[row]

    def __deepcopy__(self, memo: Any) -> "Rows":
        return Rows.of(make_batch(deepcopy(to_tensors(self))))


def _notes(rows: Rows) -> dict[Any, Any]:
    """A tree's attributes are its columns, so this goes round them."""
    return object.__getattribute__(rows, "__dict__")


class _Row(Columns):
    """Its tensors are views of the columns. `done` marks any end of an episode."""

    def __init__(self, columns: Columns, row: int) -> None:
        super().__init__(select(columns, row))
        if "terminated" in self and "truncated" in self:
            self.setdefault("done", self["terminated"] | self["truncated"])

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "reward" and value is not (old := self[key]):
            place, given = old.view_as(old), torch.as_tensor(value).detach().reshape(old.shape).clone()
            old.set_(old.clone())  # whoever holds the old reward keeps its value
            value = place.copy_(given)
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Columns, (dict(self),)  # a copy is no part of the batch


def are_transitions(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping | Batch)
