"""One reward model with its weight, as the estimator calls it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from engine.data.batch import Batch, as_array
from engine.errors import ConfigError, NonFiniteError, TreadleError
from engine.schedules import value_at
from middleware.reward_models.settings import RewardModelSettings


def name_of_model(model: Any) -> str:
    name = getattr(model, "name", None)
    return name if isinstance(name, str) else getattr(model, "__name__", type(model).__name__)


class Weighted:
    def __init__(self, name: str, model: Any, settings: RewardModelSettings) -> None:
        self.name, self.model, self._settings = name, model, settings
        self.silent: bool | None = None  # whether every call so far has returned None and changed nothing
        self._estimate = getattr(model, "estimate", model)
        if isinstance(model, type) or not callable(self._estimate):
            raise ConfigError(f"A reward model is a function, or an object with estimate(batch). Got {model!r}.")

    @property
    def replaces(self) -> bool:
        mode = self._settings.mode
        return mode == "replace" if mode else getattr(self.model, "replaces_reward", False)

    def part(self, batch: Batch, reward: np.ndarray, env_step: int) -> np.ndarray:
        """What this model adds to the rows' `reward`, or puts in its place."""
        result = self._estimate(batch)
        edited = result is None or isinstance(result, Batch | Mapping)
        estimate = as_array((batch if result is None else result)["reward"] if edited else result)
        if estimate.shape != reward.shape:
            raise TreadleError(
                f"The reward model {self.name} should give one number for each of {len(reward)} rows, but its "
                f"result has shape {list(estimate.shape)}."
            )
        if not np.isfinite(estimate).all():
            raise NonFiniteError(f"The reward model {self.name} gave a NaN or an infinity.")
        self.silent = self.silent is not False and result is None and np.array_equal(estimate, reward)
        weight = value_at(self._settings.weight, env_step)
        return weight * (estimate - reward if edited and not self.replaces else estimate)
