"""Counting the units of a network that have all but stopped responding (Sokar 2023)."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from policies.networks.layers import ACTIVATIONS

_DORMANT_BELOW = 0.025  # of the mean activity in the unit's layer
_NAMES = {*ACTIVATIONS, *(f"{name}_" for name in ACTIVATIONS)}


def dormant_in(activations: Tensor) -> Tensor:
    """For each unit of a layer, whether it is dormant. A unit is a feature of [B, ..., size], or an image's channel."""
    sizes = activations.abs().float()
    activity = sizes.mean((0, 2, 3)) if sizes.ndim == 4 else sizes.flatten(0, -2).mean(0)
    return activity <= _DORMANT_BELOW * activity.mean()


class DormantUnits(TorchFunctionMode):
    """Looks at what each activation function gives while it is entered, so a network needs no special layers."""

    def __init__(self) -> None:
        super().__init__()
        self._layers: list[Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", None) in _NAMES and isinstance(result, Tensor) and result.ndim > 1:
            self._layers.append(dormant_in(result))
        return result

    def share(self) -> Tensor | None:
        return torch.cat(self._layers).float().mean() if self._layers else None
