"""A loss's coefficients. They are tensors changed in place, so that compiled code sees each change."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.config.schedules import value_at
from engine.errors import did_you_mean
from policies.core.settings import is_schedule


class Coefficients:
    """One scalar tensor for each number or schedule in `policy.learn`, read and set as an attribute."""

    _configured: dict[str, Any]
    _schedules: dict[str, Any]
    _tensors: dict[str, Tensor]

    def __init__(self, settings: Mapping[str, Any], device: torch.device) -> None:
        schedules = {name: value for name, value in settings.items() if is_schedule(value)}
        configured = {name: value for name, value in settings.items() if type(value) in (int, float)} | schedules
        tensors = {
            name: torch.tensor(value_at(value, 0), dtype=torch.float32, device=device)
            for name, value in configured.items()
        }
        vars(self).update(_configured=configured, _schedules=schedules, _tensors=tensors)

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

    def changed(self, env_step: int) -> dict[str, list[float]]:
        """Those that code has moved from their settings, each with its setting."""
        pairs = {name: [self._tensors[name].item(), setting] for name, setting in self._settings_at(env_step).items()}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def restore(self, changed: Mapping[str, list[float]], env_step: int) -> None:
        """A setting that is new since the save wins."""
        for name, setting in self._settings_at(env_step).items():
            value, then = changed.get(name, (setting, setting))
            self._tensors[name].fill_(value if then == setting else setting)

    def _settings_at(self, env_step: int) -> dict[str, float]:
        return {name: float(np.float32(value_at(value, env_step))) for name, value in self._configured.items()}


def adapt_kl_weight(weight: Tensor, kl: float, target: float) -> None:
    """Raise a KL penalty when the policy moved too far, and lower it when it hardly moved (Schulman 2017)."""
    if kl > 2 * target:
        weight.mul_(1.5)
    elif kl < target / 2:
        weight.mul_(0.5)
