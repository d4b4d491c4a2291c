"""What RND and ICM share: a prediction error, paid as a bonus on a steady scale."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from torch import Tensor

from engine.data.batch import Batch, as_array
from engine.data.columns import Columns
from middleware import flow
from middleware.reward_models.inputs import Inputs
from middleware.reward_models.learned import LearnedRewardModel
from middleware.reward_models.marks import read_by, takes_columns
from middleware.reward_models.scales import Scale
from middleware.reward_models.settings import RndSettings
from middleware.reward_models.streams import rows_at


class Novelty(LearnedRewardModel):
    """The bonus is `_error` over the running deviation of the error's return, so that fading novelty shows."""

    def __init__(self, cfg: Mapping[str, Any], settings: RndSettings, observation_space: Space) -> None:
        super().__init__(cfg, settings.learning_rate)
        self.settings, self.batch_size = settings, settings.batch_size
        self._inputs, self._returns = Inputs(observation_space, self.device), Scale((), self.device)
        self._running_returns: dict[int, np.ndarray] = {}  # by a fragment's first stream

    @takes_columns
    def observe(self, trajectories: Batch) -> None:
        """Bring both normalisers up to date with a fresh [T, envs] fragment."""
        fragment = self._placed(trajectories)
        flags = self._inputs.count_fragment(fragment)
        valid, returns = flags["valid"], np.zeros(flags["valid"].shape)
        rows = rows_at(read_by(self._error, fragment), valid.nonzero(), valid.shape)
        returns[valid] = as_array(self._evaluated("_error", rows))
        running = self._running_returns.get(flow.first_stream(flags), np.zeros(0))
        if len(running) != valid.shape[1]:
            running = np.zeros(valid.shape[1])
        for errors, stepped in zip(returns, valid, strict=True):
            errors += running * np.where(stepped, self.settings.discount_factor, 1)
            running = errors
        self._running_returns[flow.first_stream(flags)] = running
        self._returns.update(returns[valid])

    def state_dict(self) -> dict[str, Any]:
        running = {stream: returns.copy() for stream, returns in self._running_returns.items()}
        return {**super().state_dict(), "running_returns": running}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._running_returns = {stream: returns.copy() for stream, returns in state["running_returns"].items()}

    def _bonus(self, rows: Columns) -> Tensor:
        return self._error(rows) / self._returns.spread.float()

    def _error(self, rows: Columns) -> Tensor:
        raise NotImplementedError

    def saved_parts(self) -> dict[str, Any]:
        return {**super().saved_parts(), "observations": self._inputs.moments, "returns": self._returns}
