"""The base of reward models that learn from `data.source`."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any, ClassVar

import torch

from engine.data.batch import Batch
from engine.data.columns import Columns, take
from engine.datasets.dataset import Dataset
from engine.datasets.load import load_dataset
from engine.envs.make import Envs
from middleware.reward_models.inputs import RowInputs
from middleware.reward_models.learned import LearnedRewardModel
from middleware.reward_models.marks import takes_columns


class ImitationRewardModel(LearnedRewardModel):
    """A learned model with `demonstrations`, whose estimate takes the reward's place.

    With `actions`, a row's `features` are of its observation and action. Without, they are of its next observation.
    """

    replaces_reward = True
    audited = True
    _prepares_when_frozen = False  # it would load the data
    needs_data: ClassVar[bool] = True
    needs_rewards: ClassVar[bool] = False  # of the demonstrations
    clip: ClassVar[float] = 10.0  # the features' limit, in deviations of the demonstrations

    def __init__(
        self, cfg: Mapping[str, Any], envs: Envs | Dataset, learning_rate: float = 1e-3, actions: bool = True
    ) -> None:
        super().__init__(cfg, learning_rate)
        self._cfg, self._envs = cfg, envs
        self._inputs = RowInputs(envs.observation_space, self.device, envs.action_space if actions else None, self.clip)
        self.feature_size = self._inputs.size
        self._fitted: dict[str, Any] | None = None
        self._fingerprint: Mapping[str, Any] | None = None

    def fit(self) -> Mapping[str, Any] | None:
        """Runs once, before the first step of a new run. What it returns is kept as `fitted`, in checkpoints too."""
        return None

    @cached_property
    def demonstrations(self) -> Dataset:
        """Loaded on first use, so never for a frozen model."""
        return load_dataset(self._cfg.get("data") or {}, self._envs, needs_rewards=self.needs_rewards)

    def sample_demonstrations(self, count: int) -> Columns:
        """Rows drawn evenly, as tensors on `device`."""
        return self.on_device(take(self.demonstrations.rows, self.rng.integers(len(self.demonstrations), size=count)))

    def features(self, rows: Mapping[str, Any]) -> Columns:
        """`vector` is [rows, feature_size], standardised by the demonstrations. Images are `image0` and so on."""
        self._get_ready()
        return self._inputs.of(rows)

    @torch.enable_grad()
    def prepare(self) -> None:
        if self._fingerprint is not None:
            self.demonstrations.load_state_dict(self._fingerprint)
        if self._fitted is None:
            self._fingerprint = self.demonstrations.state_dict()
            self._inputs.count_rows(self.demonstrations.rows)
            self._fitted = {}  # so that `fit` can ask for features
            self._fitted.update(self.fit() or {})

    @takes_columns
    def update(self, batch: Batch) -> Mapping[str, Any]:
        """A model whose `fit` gave a loss has finished learning, and reports that."""
        return {"loss": self.fitted["loss"]} if "loss" in self.fitted else super().update(batch)

    @property
    def fitted(self) -> dict[str, Any]:
        self._get_ready()
        assert self._fitted is not None
        return self._fitted

    def saved_parts(self) -> dict[str, Any]:
        return {**super().saved_parts(), "inputs": self._inputs.moments}

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "fitted": deepcopy(self._fitted), "demonstrations": self._fingerprint}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._fitted, self._fingerprint = deepcopy(state["fitted"]), state["demonstrations"]
        if self._fitted is not None:
            self._fitted.update(
                {name: self.on_device(each) for name, each in self._fitted.items() if torch.is_tensor(each)}
            )

    def _get_ready(self) -> None:
        if self._fitted is None:
            self.prepare()
