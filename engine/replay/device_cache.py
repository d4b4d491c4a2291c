"""Copies of replay's arrays on a device, so that a row crosses to it once at most, and not with every batch."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.data.columns import Columns, leaves, map_columns
from engine.data.memory import room_on
from engine.data.transfers import dtype_on, indexable, to_device, to_host

_HEADROOM_BYTES = 1 << 24  # spare in each block of an array that grows, so that a small one needs few blocks
_CHUNK_BYTES = 1 << 26  # a large transfer goes in pieces, so that it needs little memory on the way


class Rows(NamedTuple):
    """Rows of a stored array that have not been read yet."""

    array: np.ndarray
    numbers: np.ndarray
    arranged: Callable[[Any], Any] = lambda rows: rows

    def on_host(self) -> np.ndarray:
        return self.arranged(self.array.take(self.numbers, 0))


class DeviceCache:
    """Rows that were written on the device are missing from the host's arrays until `fetch`."""

    def __init__(self, device: torch.device, fixed: Sequence[np.ndarray], growing: Sequence[np.ndarray]) -> None:
        self.device = device
        self._is_ahead = False
        with room_on(device, sum(array.nbytes for array in (*fixed, *growing))):
            copies = [_Copy(each, device, 0) for each in fixed] + [_Copy(e, device, _headroom(e)) for e in growing]
        self._growing = copies[len(fixed) :]
        self._copies = {id(copy.array): copy for copy in copies}

    def follow(self, growing: Sequence[np.ndarray]) -> None:
        """These have taken the places of those that it was given, if any has grown."""
        for copy, array in zip(self._growing, growing, strict=True):
            if array is not copy.array:
                self._copies[id(array)] = self._copies.pop(id(copy.array))
                copy.array = array

    def fill(self) -> None:
        """Upload all that the host's arrays hold."""
        for copy in self._copies.values():
            for numbers in _in_chunks(copy.array, np.arange(len(copy.array))):
                self.refresh([Rows(copy.array, numbers)])

    def take(self, columns: Any) -> Any:
        """The columns, with each of their `Rows` read on the device. All the row numbers cross in one copy."""
        reads = {id(rows): self._copy(rows).reads(rows.numbers) for _, rows in leaves(columns) if type(rows) is Rows}
        sent = self._sent(each for parts in reads.values() for part in parts for each in part[1:])

        def read(rows: Rows) -> Tensor:
            values = _gathered(reads[id(rows)], sent).view(self._copy(rows).dtype)
            return rows.arranged(values.to(dtype_on(self.device, values.dtype)))

        return map_columns(lambda column: read(column) if type(column) is Rows else column, columns)

    def refresh(self, written: Iterable[Rows]) -> None:
        """The host's arrays have new values in these rows. They cross in one copy."""
        writes = []
        for rows in written:
            for block, places, chosen in self._copy(rows).writes(rows.numbers, ahead=False):
                writes.append((block, places, indexable(torch.from_numpy(rows.array[rows.numbers[chosen]]))))
        sent = self._sent(each for write in writes for each in write[1:])
        for block, places, values in writes:
            block[sent(places)] = sent(values)

    def put(self, given: Iterable[tuple[Rows, Tensor, np.ndarray]]) -> None:
        """For each `(rows, values, sources)`, write `values[sources]` in those rows, on the device alone."""
        writes = []
        for rows, values, sources in given:
            for block, places, chosen in self._copy(rows).writes(rows.numbers, ahead=True):
                writes.append((block, indexable(values), places, sources[chosen]))
        sent = self._sent(each for write in writes for each in write[2:])
        for block, values, places, sources in writes:
            block[sent(places)] = values[sent(sources)].to(block.dtype)
        self._is_ahead = True

    def fetch(self) -> None:
        """Bring the host's arrays up to date."""
        for copy in self._copies.values() if self._is_ahead else ():
            for numbers in _in_chunks(copy.array, np.flatnonzero(copy.ahead)):
                values = _gathered(parts := copy.reads(numbers), self._sent(e for part in parts for e in part[1:]))
                copy.array[numbers] = to_host(values)
            copy.ahead[:] = False
        self._is_ahead = False

    def _copy(self, rows: Rows) -> "_Copy":
        return self._copies[id(rows.array)]

    def _sent(self, arrays: Iterable[np.ndarray | Tensor | None]) -> Callable[[Any], Tensor]:
        """Upload these together, each once. The result finds each one's copy."""
        there = to_device(Columns({str(id(each)): each for each in arrays if each is not None}), self.device)
        return lambda array: there[str(id(array))]


Part = tuple[Tensor, np.ndarray, Any]  # a block, places in it, and which of the rows that were asked for those are


class _Copy:
    """One array in blocks of rows. It grows by another block, since a larger one would mean holding it twice."""

    def __init__(self, array: np.ndarray, device: torch.device, headroom: int) -> None:
        self.array, self._device = array, device
        own = torch.from_numpy(array[:0].copy()).dtype
        self.dtype = dtype_on(device, own) if own.is_floating_point else own
        self.ahead = np.zeros(0, bool)  # the rows that the host lacks
        self._blocks: list[Tensor] = []
        self._add_block(len(array) + headroom)

    def reads(self, numbers: np.ndarray) -> list[Part]:
        """The first part has a place for every row, and the later ones put right those that lie in other blocks."""
        first, *others = self._blocks
        if not others:
            return [(first, numbers, None)]
        return [(first, np.minimum(numbers, len(first) - 1), None), *self._parts(numbers.ravel(), skip=1)]

    def writes(self, numbers: np.ndarray, ahead: bool) -> list[Part]:
        if (lacking := len(self.array) - len(self.ahead)) > 0:
            added = len(self.ahead) - len(self._blocks[0])
            with room_on(self._device, self.array.nbytes):
                self._add_block(max(lacking, added // 2, _headroom(self.array)))
        self.ahead[numbers] = ahead
        return self._parts(numbers) if len(self._blocks) > 1 else [(self._blocks[0], numbers, slice(None))]

    def _parts(self, numbers: np.ndarray, skip: int = 0) -> list[Part]:
        parts = []
        for block, end in list(zip(self._blocks, accumulate(map(len, self._blocks)), strict=True))[skip:]:
            start = end - len(block)
            if len(chosen := np.flatnonzero((start <= numbers) & (numbers < end))):
                parts.append((block, numbers[chosen] - start, chosen))
        return parts

    def _add_block(self, rows: int) -> None:
        signed = indexable(torch.empty(0, dtype=self.dtype)).dtype
        self._blocks.append(torch.empty((rows, *self.array.shape[1:]), dtype=signed, device=self._device))
        self.ahead = np.append(self.ahead, np.zeros(rows, bool))


def _gathered(parts: Sequence[Part], sent: Callable[[Any], Tensor]) -> Tensor:
    (first, numbers, _), *others = parts
    values = first[sent(numbers)]
    for block, places, chosen in others:
        values.view(numbers.size, *block.shape[1:])[sent(chosen)] = block[sent(places)]
    return values


def _headroom(array: np.ndarray) -> int:
    return min(_rows_within(array, _HEADROOM_BYTES), len(array))


def _in_chunks(array: np.ndarray, numbers: np.ndarray) -> list[np.ndarray]:
    size = _rows_within(array, _CHUNK_BYTES)
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def _rows_within(array: np.ndarray, size: int) -> int:
    return max(size // max(array[:1].nbytes, 1), 1)
