"""One reward model with its weight, as the estimator calls it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from engine.config.schedules import value_at
from engine.data.batch import Batch, as_array, make_batch
from engine.data.columns import Columns, leaves
from engine.data.reserved import ENVIRONMENT_COLUMNS
from engine.data.rows import Rows, are_transitions, column_of
from engine.data.transfers import copied, is_on_device, opened, to_host
from engine.errors import ConfigError, NonFiniteError, TreadleError
from middleware.reward_models.settings import RewardModelSettings


def name_of_model(model: Any) -> str:
    name = getattr(model, "name", None)
    return name if isinstance(name, str) else getattr(model, "__name__", type(model).__name__)


class Weighted:
    def __init__(self, name: str, model: Any, settings: RewardModelSettings) -> None:
        self.name, self.model, self._settings = name, model, settings
        self.silent: bool | None = None  # whether every call so far has returned None and changed nothing
        self.records_columns = bool(getattr(model, "records_columns", False))
        self._wants_names: dict[object, bool] = {}
        self._estimate = getattr(model, "estimate", model)
        if isinstance(model, type) or not callable(self._estimate):
            raise ConfigError(f"A reward model is a function, or an object with estimate(batch). Got {model!r}.")

    @property
    def replaces(self) -> bool:
        mode = self._settings.mode
        return mode == "replace" if mode else getattr(self.model, "replaces_reward", False)

    @property
    def is_audited(self) -> bool:
        return bool(getattr(self.model, "audited", False))

    @property
    def works_on_device(self) -> bool:
        return bool(getattr(self.model, "works_on_device", False))

    def takes_columns(self, method: str) -> bool:
        return getattr(getattr(self.model, method, None), "takes_columns", False)

    def part(self, batch: Batch, reward: np.ndarray, env_step: int) -> np.ndarray:
        """What this model adds to the rows' `reward`, or puts in its place."""
        return value_at(self._settings.weight, env_step) * self.unweighted(batch, reward)

    def unweighted(self, batch: Batch, reward: np.ndarray) -> np.ndarray:
        batch, result = self._estimated(batch)
        edited = result is None or isinstance(result, Batch | Mapping)
        returned = batch if result is None else result
        if edited and "reward" not in returned:
            raise TreadleError(f"The reward model {self.name} gave a batch with no `reward`. Return the numbers alone.")
        estimate = self._numbers(returned["reward"] if edited else result, "estimate")
        if estimate.shape != reward.shape:
            raise TreadleError(
                f"The reward model {self.name} should give one number for each of {len(reward)} rows, but its "
                f"result has shape {list(estimate.shape)}."
            )
        if not np.isfinite(estimate).all():
            raise NonFiniteError(f"The reward model {self.name} gave a NaN or an infinity.")
        self.silent = self.silent is not False and result is None and np.array_equal(estimate, reward)
        return estimate - reward if edited and not self.replaces else estimate

    def _estimated(self, batch: Batch) -> tuple[Batch, Any]:
        batch, result = self._call(self._estimate, batch)
        if are_transitions(result):
            result = {"reward": column_of(result, "reward", batch["reward"], f"The reward model {self.name}")}
        return batch, result

    def _call(self, method: Callable[[Batch], Any], batch: Batch) -> tuple[Batch, Any]:
        """The batch that the method was given, and its result.

        A loop over the batch gives rows. If the first call then fails, the method may want the columns' names, which
        is what a loop over any other batch gives.
        """
        if type(batch) is Columns:
            return batch, method(batch)
        if (key := getattr(method, "__name__", None)) in self._wants_names:
            return batch, method(batch if self._wants_names[key] else Rows.of(batch))
        rows = Rows.of(make_batch(copied(opened(batch))))
        try:
            self._wants_names[key] = False
            return rows, method(rows)
        except Exception as error:
            if not Rows.was_looped_over(rows):
                raise
            self._wants_names[key] = True
            try:
                return batch, method(batch)
            except Exception:
                raise error from None

    def update(self, batch: Batch) -> dict[str, float]:
        """Train the model, and give the stats to log. A number by itself is the loss."""
        _, result = self._call(self.model.update, batch)
        stats = {} if result is None else result if isinstance(result, Mapping) else {"loss": result}
        if there := {stat: value for stat, value in stats.items() if is_on_device(value)}:
            stats = {**stats, **to_host(there)}
        numbers = {stat: self._numbers(value, f"stat `{stat}`") for stat, value in stats.items()}
        if stat := next((stat for stat, value in numbers.items() if value.size != 1), None):
            raise TreadleError(f"The reward model {self.name} should give one number as its stat `{stat}`.")
        return {stat: value.item() for stat, value in numbers.items()}

    def observe(self, trajectories: Batch) -> Columns:
        """Show the model a fresh batch, and give the columns that it records."""
        shape, result = tuple(trajectories["reward"].shape), self.model.observe(trajectories)
        if isinstance(result, Batch | Mapping) != self.records_columns:
            raise TreadleError(
                f"The reward model {self.name}'s observe should return a dict of columns if it has records_columns = "
                f"True, and nothing if not (got {type(result).__name__})."
            )
        if not self.records_columns:
            return Columns()
        columns = to_host(result if isinstance(result, Batch) else dict(result))
        for path, column in leaves(columns):
            if column.shape[:2] != shape or path[0] in ENVIRONMENT_COLUMNS:
                raise TreadleError(
                    f"The reward model {self.name} records `{path[0]}` with shape {list(column.shape)}. A column needs "
                    f"a name of its own, and a shape that begins {list(shape)}."
                )
        return columns

    def _numbers(self, given: Any, what: str) -> np.ndarray:
        with suppress(ValueError, RuntimeError):  # ragged, or a list of tensors with gradients
            if (numbers := as_array(given)).dtype.kind in "biuf":
                return numbers
        raise TreadleError(f"The reward model {self.name}'s {what} should be numeric (got {type(given).__name__}).")
