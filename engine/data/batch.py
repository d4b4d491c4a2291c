"""Batches as stages pass them on: treetensor trees. This is the only module that builds or opens one.

It goes through the tree's storage, which is a thousand times faster than the public constructor and keeps the
order of keys.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from engine.data.columns import Columns

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # they use deprecated parts of torch and NumPy as they load
    from treetensor.torch import Tensor as Batch
    from treevalue import TreeValue
    from treevalue.tree.common import create_storage

__all__ = ["Batch", "as_array", "make_batch", "replace_columns", "to_arrays", "to_tensors"]

# A column with one of these names would hide the tree's method, so in a tree it has an underscore added.
_METHODS = [name for name in dir(Batch) if not name.startswith("_")]
_ESCAPED = {name + "_" * count: name + "_" * (count + 1) for name in _METHODS for count in range(4)}
_UNESCAPED = {escaped: name for name, escaped in _ESCAPED.items()}
_BRANCHES = (dict, TreeValue)
_LEAVES = (np.ndarray, torch.Tensor)


def make_batch(columns: Mapping[str, Any]) -> Batch:
    """A batch from nested dicts of arrays, tensors or lists. It shares their memory."""
    return Batch(create_storage(_escaped(columns)))


def replace_columns(batch: Batch, **columns: Any) -> Batch:
    """A new batch with these columns added or replaced. The others are shared with the old one."""
    return make_batch({**to_tensors(batch), **columns})


def to_tensors(batch: Any) -> Any:
    """`Columns` of plain tensors that share the batch's memory."""
    return _opened(batch, _as_tensor, {})


def to_arrays(batch: Any) -> Any:
    """`Columns` of NumPy arrays that share the batch's memory."""
    if type(batch) is Columns:
        return Columns({key: value if type(value) is np.ndarray else to_arrays(value) for key, value in batch.items()})
    return _opened(batch, as_array, {})


def as_array(column: Any) -> np.ndarray:
    if type(column) is np.ndarray:
        return column
    if isinstance(column, torch.Tensor):
        return column.numpy(force=True) if column.requires_grad or not column.is_cpu else column.numpy()
    return np.asarray(column)


def _as_tensor(column: Any) -> torch.Tensor:
    if type(column) is np.ndarray:
        return torch.from_numpy(column)
    return column if isinstance(column, torch.Tensor) else torch.as_tensor(column)


def _escaped(branch: Any) -> dict[str, Any]:
    if isinstance(branch, TreeValue):
        return branch._detach().dump()
    return {
        _ESCAPED.get(key, key): _escaped(value) if isinstance(value, _BRANCHES) else _as_tensor(value)
        for key, value in branch.items()
    }


def _opened(batch: Any, convert: Callable[[Any], Any], names: Mapping[str, str]) -> Any:
    if isinstance(batch, TreeValue):
        batch, names = batch._detach().dump(), _UNESCAPED
    elif not isinstance(batch, dict):
        return convert(batch)
    columns = Columns()
    for key, value in batch.items():
        is_leaf = type(value) in _LEAVES or not isinstance(value, _BRANCHES)
        columns[names.get(key, key)] = convert(value) if is_leaf else _opened(value, convert, names)
    return columns
