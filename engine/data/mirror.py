"""Copies of replay's arrays on a GPU, so that a row crosses to it once and not with every batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data.columns import leaves, map_columns


class Mirror:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: dict[int, Tensor] = {}  # by the array's id, which stays as it grows

    def take(self, arrays: Any, rows: Any) -> Any:
        """As `columns.take`, but the result is on the device."""
        index = torch.as_tensor(rows, device=self._device)
        return map_columns(lambda array: self._copy_of(array)[index], arrays)

    def refresh(self, arrays: Any, rows: Any) -> None:
        """These rows have been written."""
        index = torch.as_tensor(rows, dtype=torch.int64, device=self._device)
        for _, array in leaves(arrays):
            self._copy_of(array)[index] = torch.from_numpy(array[rows]).to(self._device)

    def _copy_of(self, array: np.ndarray) -> Tensor:
        copy = self._copies.get(id(array))
        if copy is None:
            copy = self._copies[id(array)] = torch.from_numpy(array).to(self._device, copy=True)
        elif len(copy) < len(array):
            copy = self._copies[id(array)] = torch.cat([copy, torch.from_numpy(array[len(copy) :]).to(self._device)])
        return copy
