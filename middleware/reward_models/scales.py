"""Running moments that compiled code can read."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from engine.data.columns import Columns
from engine.data.moments import RunningMoments
from engine.data.transfers import to_device
from engine.devices import widest_float

_CONSTANT = 1e-8  # a variance under this gives no scale to measure by


class Scale(RunningMoments):
    """The tensors `centre` and `spread` follow the mean and the deviation, in place, on the `device`.

    If it `spares_constants`, a number that has never varied has a spread of 1.
    """

    def __init__(self, shape: tuple[int, ...], device: torch.device, spares_constants: bool = False) -> None:
        super().__init__(shape)
        self._spares_constants = spares_constants
        self._both = torch.empty((2, *shape), dtype=widest_float(device), device=device)
        self.centre, self.spread = self._both.unbind()
        self._follow()

    def merge(self, more: Columns) -> None:
        super().merge(more)
        self._follow()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._follow()

    def _follow(self) -> None:
        spread = np.where(self.variance < _CONSTANT, 1, self.deviation) if self._spares_constants else self.deviation
        if self._both.is_cpu:
            self._both.numpy()[:] = self.mean, spread
        elif self.centre.ndim:
            self._both.copy_(to_device(np.stack([self.mean, spread]), self._both.device))
        else:  # a lone number goes with its kernel, and needs no copy
            self.centre.fill_(float(self.mean))
            self.spread.fill_(float(spread))
