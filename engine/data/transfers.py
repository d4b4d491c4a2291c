"""Moving columns between the host and a device.

A crossing costs about as much for a few bytes as for many thousand, and each one to the host waits for all the work
that the device has queued. So columns cross together.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data.batch import Batch, as_array, make_batch, to_tensors
from engine.data.columns import Columns, concatenate, leaves, map_columns, map_paths, take
from engine.devices import has_graphs, widest_float

Path = tuple[str, ...]

_ALIGNMENT = 256  # libraries choose their kernels by it, so a column must be aligned as a tensor of its own would be
_LARGE = 1 << 20  # bytes, from which packing a column takes longer than a crossing of its own
# Torch can store these, but has few operations for them.
_WIDENED = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def is_on_device(column: object) -> bool:
    return isinstance(column, Tensor) and not column.is_cpu


def device_of(columns: Any) -> torch.device | None:
    """Where the columns that are not on the host lie. None if there are no such."""
    if not isinstance(columns, dict):
        return columns.device if is_on_device(columns) else None
    for column in columns.values():
        on_host = type(column) is np.ndarray or (type(column) is Tensor and column.is_cpu)
        if not on_host and (device := device_of(column)) is not None:
            return device
    return None


def opened(batch: Any) -> Any:
    """`Columns` that share the batch's memory: arrays for those on the host, and tensors for those on a device."""
    if type(batch) is Tensor:
        return as_array(batch) if batch.is_cpu else batch
    if type(batch) is Columns:
        return Columns({key: value if type(value) is np.ndarray else opened(value) for key, value in batch.items()})
    columns = batch if isinstance(batch, dict | np.ndarray) else to_tensors(batch)
    return map_columns(lambda column: column if is_on_device(column) else _array_or_columns(column), columns)


def dtype_on(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the device works on such values."""
    return widest_float(device) if dtype is torch.float64 else _WIDENED.get(dtype, dtype)


def to_device(batch: Any, device: torch.device) -> Any:
    """`Columns` of tensors on the device, in `dtype_on` it. Those that were there already are not copied."""
    columns = to_tensors(batch)
    if device.type == "cpu":
        return columns if device_of(columns) is None else to_tensors(to_host(columns))
    small = {path: each for path, each in leaves(columns) if can_be_packed(each)}
    moved = Parcel(small, device).send(small) if len(small) > 1 else {}
    return map_paths(lambda path, each: moved[path] if path in moved else _moved_alone(each, device), columns)


def to_host(batch: Any) -> Any:
    """`Columns` of arrays. Those that were on the host already are not copied."""
    if device_of(columns := opened(batch)) is None:
        return columns
    small = {path: each for path, each in leaves(columns) if is_on_device(each) and each.nbytes < _LARGE}
    arrived = unpacked(packed(small).numpy(force=True), small) if len(small) > 1 else {}
    return map_paths(lambda path, each: arrived[path] if path in arrived else as_array(each), columns)


def batch_in_one_place(columns: Columns) -> Batch:
    """A batch for a user's code: if any column is on a device, all are, but for `row_id`, which only replay reads."""
    if (device := device_of(columns)) is None:
        return make_batch(columns)
    moved = to_device({name: column for name, column in columns.items() if name != "row_id"}, device)
    return make_batch({**columns, **moved})


def copied(columns: Any) -> Any:
    """A copy of each array or tensor, where it lies."""
    return map_columns(lambda column: column.clone() if isinstance(column, Tensor) else np.copy(column), columns)


def indexable(column: Tensor) -> Tensor:
    """The same bits, as signed integers if they are unsigned ones that a GPU cannot index."""
    return column.view(_SIGNED[column.dtype]) if column.dtype in _SIGNED else column


def take_rows(columns: Any, rows: np.ndarray) -> Any:
    """As `columns.take`, where some columns may be on a device. The row numbers cross to it once."""
    device = device_of(columns)
    if device is None:
        return take(columns, rows)
    index = to_device(rows, device)
    return map_columns(
        lambda each: indexable(each)[index].view(each.dtype) if is_on_device(each) else each.take(rows, 0), columns
    )


def join_rows(parts: Sequence[Any]) -> Any:
    """As `concatenate`, for arrays or tensors. If any part has a column on a device, the result has all there."""
    device = next(filter(None, map(device_of, parts)), None)
    if device is None:
        return concatenate(parts)
    return map_columns(lambda *columns: torch.cat(columns), *(to_device(part, device) for part in parts))


def can_be_packed(column: Tensor) -> bool:
    return column.is_cpu and column.nbytes < _LARGE and not column.requires_grad and column.dtype is not torch.bfloat16


class Parcel:
    """Room on a device for host columns like `example`, in one block, so that they cross in one copy."""

    def __init__(self, example: Mapping[Path, Tensor], device: torch.device) -> None:
        dtypes = [dtype_on(device, column.dtype) for column in example.values()]
        sizes = [column.numel() * dtype.itemsize for column, dtype in zip(example.values(), dtypes, strict=True)]
        *starts, end = accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)
        staged = np.empty(end, np.uint8)
        self._staged, self._block = torch.from_numpy(staged), torch.empty(end, dtype=torch.uint8, device=device)
        self._waits = not has_graphs(device)
        self._places: dict[Path, np.ndarray] = {}
        self.columns: dict[Path, Tensor] = {}
        for (path, column), dtype, start, size in zip(example.items(), dtypes, starts, sizes, strict=True):
            self._places[path] = staged[start : start + size].view(array_dtype(dtype)).reshape(column.shape)
            self.columns[path] = self._block[start : start + size].view(dtype).view(column.shape)

    def send(self, columns: Mapping[Path, np.ndarray | Tensor]) -> dict[Path, Tensor]:
        """Overwrite `columns` with these, and return them."""
        for path, place in self._places.items():
            place[...] = as_array(columns[path])
        # CUDA has read ordinary host memory by the time that this returns, so the next call may write there again.
        self._block.copy_(self._staged, non_blocking=not self._waits)
        return self.columns


def packed(columns: Mapping[Path, Tensor]) -> Tensor:
    """The bytes of columns that are on one device, for `unpacked`."""
    flat = [columns[path].detach().contiguous().view(-1) for path in _widest_first(columns)]
    return torch.cat([each.as_strided(each.shape, (1,)).view(torch.uint8) for each in flat])


def unpacked(block: np.ndarray, like: Mapping[Path, Tensor]) -> dict[Path, np.ndarray]:
    arrays, start = {}, 0
    for path in _widest_first(like):
        column = like[path]
        arrays[path] = block[start : start + column.nbytes].view(array_dtype(column.dtype)).reshape(column.shape)
        start += column.nbytes
    return arrays


def _widest_first(columns: Mapping[Path, Tensor]) -> list[Path]:
    """In this order each column is aligned, with no padding."""
    return sorted(columns, key=lambda path: -columns[path].itemsize)


def _moved_alone(column: Tensor, device: torch.device) -> Tensor:
    if column.device == device and column.dtype not in _WIDENED:
        return column
    queued = column.is_cpu and has_graphs(device)
    return column.to(dtype_on(device, column.dtype)).to(device, non_blocking=queued)


def _array_or_columns(column: Any) -> np.ndarray | Columns:
    return as_array(column) if isinstance(column, np.ndarray | Tensor) else opened(to_tensors(column))


@cache
def array_dtype(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
