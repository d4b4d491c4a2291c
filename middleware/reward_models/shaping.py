"""Potential-based shaping (Ng 1999): a hint from a function of the observation, which changes no policy's rank."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from engine.config.schema import setting
from engine.data.batch import Batch, as_array, to_arrays
from engine.data.columns import row_count
from engine.data.transfers import copied
from engine.errors import ConfigError, TreadleError
from middleware.reward_models.marks import takes_columns
from middleware.reward_models.settings import POTENTIALS, ShapingSettings, settings_for
from policies.core.contract import Policy

Numbers = TypeVar("Numbers", np.ndarray, Tensor)


def shaping_term(potential: Numbers, next_potential: Numbers, discount: Numbers) -> Numbers:
    """A discounted sum of these keeps only its two ends, so it is right over any number of steps."""
    return discount * next_potential - potential


class ShapingRewardModel:
    """It uses each row's own `discount`, which is 0 at a termination."""

    name = "shaping"

    def __init__(self, cfg: Mapping[str, Any], policy: Policy | None = None) -> None:
        settings: ShapingSettings = settings_for(cfg, self.name)
        self._key, part = f"{settings._path}.potential", settings.potential
        self._function = POTENTIALS.find(part.type, self._key)
        self._arguments = POTENTIALS.arguments(self._function, part.kwargs, self._key, {})
        sums_episodes = policy is not None and policy.trains_on == "episodes"
        self._bootstraps = not sums_episodes if settings.bootstraps is None else settings.bootstraps
        if setting(cfg, "policy.bonus_head", None):
            raise ConfigError(
                "policy.bonus_head sums what is added across episode ends, which spoils shaping. Unset it."
            )

    @takes_columns
    def estimate(self, batch: Batch) -> np.ndarray:
        rows = to_arrays(batch)
        discount = rows["discount"] if self._bootstraps else np.where(rows["truncated"], 0, rows["discount"])
        later = np.where(discount > 0, self._potential(rows["next_obs"]), 0)  # it need not be finite after the end
        return shaping_term(self._potential(rows["obs"]), later, discount)

    def _potential(self, obs: Any) -> np.ndarray:
        given = self._function(copied(obs), **self._arguments)
        with suppress(ValueError, TypeError):
            if (values := as_array(given).astype(float)).shape == (row_count(obs),):
                return values
        shape = getattr(given, "shape", None)
        raise TreadleError(
            f"{self._key} is given a batch of {row_count(obs)} observations, and should return one number for each "
            f"(got {type(given).__name__ if shape is None else f'shape {list(shape)}'})."
        )
