"""Batches as stages pass them on: treetensor trees. This is the only module that builds or opens one.

It goes through the tree's storage, which is a thousand times faster than the public constructor and keeps the
order of keys.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from engine.data.columns import Columns, map_columns

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # treevalue calls a deprecated torch function as it loads
    from treetensor.torch import Tensor as Batch
    from treevalue import TreeValue
    from treevalue.tree.common import create_storage

__all__ = ["Batch", "as_array", "make_batch", "replace_columns", "to_arrays", "to_tensors"]

# A column with one of these names would hide the tree's method, so in a tree it has an underscore added.
_METHODS = frozenset(name for name in dir(TreeValue) if not name.startswith("_"))


def make_batch(columns: Mapping[str, Any]) -> Batch:
    """A batch from nested dicts of arrays, tensors or lists. It shares their memory."""
    return Batch(create_storage(_escaped(columns)))


def replace_columns(batch: Batch, **columns: Any) -> Batch:
    """A new batch with these columns added or replaced. The others are shared with the old one."""
    return make_batch({**_opened(batch), **columns})


def to_tensors(batch: Any) -> Any:
    """`Columns` of plain tensors that share the batch's memory."""
    return map_columns(_as_tensor, _opened(batch))


def to_arrays(batch: Any) -> Any:
    """`Columns` of NumPy arrays that share the batch's memory."""
    return map_columns(as_array, _opened(batch))


def as_array(column: Any) -> np.ndarray:
    if isinstance(column, torch.Tensor):
        return column.numpy(force=True) if column.requires_grad or not column.is_cpu else column.numpy()
    return np.asarray(column)


def _as_tensor(column: Any) -> torch.Tensor:
    if isinstance(column, torch.Tensor):
        return column
    return torch.from_numpy(column) if isinstance(column, np.ndarray) else torch.as_tensor(column)


def _escaped(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"{key}_" if key.rstrip("_") in _METHODS else key: (
            _escaped(_opened(value)) if isinstance(value, dict | TreeValue) else _as_tensor(value)
        )
        for key, value in columns.items()
    }


def _opened(batch: Any) -> Any:
    if isinstance(batch, TreeValue):
        return _unescaped(batch._detach().dump())
    if isinstance(batch, dict):
        return {key: _opened(value) if isinstance(value, dict | TreeValue) else value for key, value in batch.items()}
    return batch


def _unescaped(columns: dict[str, Any]) -> Columns:
    return Columns(
        {
            key.removesuffix("_") if key.rstrip("_") in _METHODS else key: (
                _unescaped(value) if isinstance(value, dict) else value
            )
            for key, value in columns.items()
        }
    )
