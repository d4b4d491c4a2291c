"""Actions within bounds. Networks and these distributions work on flat vectors in [-1, 1]."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import Space, spaces
from torch import Tensor, nn

from engine.data.columns import Columns
from engine.envs.spaces import leaf_spaces, no_action
from policies.networks.distributions import ActionDistribution, Gaussian
from policies.networks.outputs import centre_and_radius

_LOG_STD_RANGE = (-20, 2)
_NEARLY_ONE = 1 - 1e-6  # tanh never reaches a bound, but recorded actions do


def action_size(space: Space) -> int:
    return no_action(space).size


class ActionScale(nn.Module):
    """Between [B, size] in [-1, 1] and actions as batches hold them, on the environment's scale."""

    centre: Tensor
    radius: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.shape, self.size = no_action(space).shape, action_size(space)
        blocks = zip(*(centre_and_radius(box) for _, box in leaf_spaces(space)), strict=True)
        for name, parts in zip(("centre", "radius"), blocks, strict=True):
            self.register_buffer(name, torch.from_numpy(np.concatenate(parts)).float(), persistent=False)

    def to_env(self, unit: Tensor) -> Tensor:
        return (self.centre + self.radius * unit).reshape(unit.shape[0], *self.shape)

    def to_unit(self, action: Tensor) -> Tensor:
        return (action.reshape(action.shape[0], -1) - self.centre) / self.radius


class _Bounded(ActionDistribution):
    @staticmethod
    def noise(rng: np.random.Generator, rows: int, space: Any) -> Any:
        size = action_size(space)
        draws = rng.random((rows, size + 1), np.float32)
        normal = rng.standard_normal((rows, size), np.float32)
        return Columns(normal=normal, uniform=2 * draws[:, 1:] - 1, chance=draws[:, :1].copy())

    @staticmethod
    def _or_uniform(action: Tensor, noise: Any, epsilon: Tensor | None) -> Tensor:
        return action if epsilon is None else torch.where(noise["chance"] < epsilon, noise["uniform"], action)


class Deterministic(_Bounded):
    """The tanh of the inputs. A sample adds `offset`, or with probability `epsilon` is uniform."""

    @staticmethod
    def input_size(space: Any) -> int:
        return action_size(space)

    def mode(self) -> Tensor:
        return self.inputs.tanh()

    def shifted(self, offset: Tensor) -> Tensor:
        return (self.mode() + offset).clamp(-1, 1)

    def sample(self, noise: Any, **exploration: Tensor) -> Tensor:
        return self._or_uniform(self.shifted(exploration["offset"]), noise, exploration.get("epsilon"))


class SquashedGaussian(_Bounded):
    """The tanh of a Gaussian, whose means and then log deviations are the inputs (Haarnoja 2018)."""

    def __init__(self, inputs: Tensor, space: Any) -> None:
        super().__init__(inputs, space)
        size = action_size(space)
        clamped = torch.cat([inputs[:, :size], inputs[:, size:].clamp(*_LOG_STD_RANGE)], dim=1)
        self._gaussian = Gaussian(clamped, _flat_box(size))

    @staticmethod
    def input_size(space: Any) -> int:
        return 2 * action_size(space)

    def mode(self) -> Tensor:
        return self._gaussian.mean.tanh()

    def sample(self, noise: Any, **exploration: Tensor) -> Tensor:
        return self._or_uniform(self._gaussian.sample(noise["normal"]).tanh(), noise, exploration.get("epsilon"))

    def sample_with_log_prob(self, normal: Tensor) -> tuple[Tensor, Tensor]:
        """The draws give the density exactly, even where the deviation is tiny."""
        wide, log_prob = self._gaussian.sample_with_log_prob(normal)
        return wide.tanh(), log_prob - _log_slope(wide)

    def log_prob(self, action: Tensor) -> Tensor:
        wide = action.clamp(-_NEARLY_ONE, _NEARLY_ONE).atanh()
        return self._gaussian.log_prob(wide) - _log_slope(wide)


@cache
def _flat_box(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,))


def _log_slope(wide: Tensor) -> Tensor:
    """Σ log(1 - tanh²), in a form that stays finite where tanh rounds to 1."""
    return (2 * (math.log(2) - wide - F.softplus(-2 * wide))).sum(1)
