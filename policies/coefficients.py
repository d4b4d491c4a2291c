"""A loss's coefficients. They are tensors changed in place, so that compiled code sees each change."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engine.errors import did_you_mean
from engine.schedules import value_at
from policies.settings import is_schedule


class Coefficients:
    """One scalar tensor for each number or schedule in `policy.learn`, read and set as an attribute."""

    _schedules: dict[str, Any]
    _tensors: dict[str, Tensor]

    def __init__(self, settings: Mapping[str, Any], device: torch.device) -> None:
        schedules = {name: value for name, value in settings.items() if is_schedule(value)}
        tensors = {
            name: torch.tensor(value_at(value, 0), dtype=torch.float32, device=device)
            for name, value in settings.items()
            if type(value) in (int, float) or name in schedules
        }
        vars(self).update(_schedules=schedules, _tensors=tensors)

    def __setattr__(self, name: str, value: Any) -> None:
        getattr(self, name).copy_(torch.as_tensor(value))

    def __getattr__(self, name: str) -> Tensor:
        tensors = vars(self).get("_tensors", {})
        if name not in tensors:
            raise AttributeError(f"policy.learn has no number '{name}'.{did_you_mean(name, tensors)}")
        return tensors[name]

    def advance(self, env_step: int) -> None:
        for name, schedule in self._schedules.items():
            self._tensors[name].fill_(value_at(schedule, env_step))

    def tensors(self) -> list[Tensor]:
        return list(self._tensors.values())

    def state_dict(self) -> dict[str, float]:
        return {name: tensor.item() for name, tensor in self._tensors.items()}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        for name in self._tensors.keys() & state.keys():
            self._tensors[name].fill_(state[name])


def adapt_kl_weight(weight: Tensor, kl: float, target: float) -> None:
    """Raise a KL penalty when the policy moved too far, and lower it when it hardly moved (Schulman 2017)."""
    if kl > 2 * target:
        weight.mul_(1.5)
    elif kl < target / 2:
        weight.mul_(0.5)
