"""What the models that learn from `data.source` share."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any, ClassVar

import torch

from engine.data.columns import Columns, take
from engine.datasets.dataset import Dataset
from engine.datasets.load import load_dataset
from engine.errors import ConfigError
from engine.notices import Notices
from middleware.reward_models.inputs import RowInputs
from middleware.reward_models.learned import LearnedReward
from middleware.reward_models.settings import settings_for
from policies.offline.marwil import BCPolicy

_CLONE_LEARNING_RATE, _CLONE_BATCH = 3e-3, 256


class Demonstrated(LearnedReward):
    """Its estimate takes the reward's place. `_fit` runs once, before the first step of a new run."""

    replaces_reward = True
    takes_images: ClassVar[bool] = True
    needs_rewards: ClassVar[bool] = False
    ending_bias: ClassVar[str] = "is always positive, so it pays for not ending an episode"
    clip: ClassVar[float] = 10.0  # deviations of the demonstrations

    def __init__(self, cfg: Mapping[str, Any], envs: Any) -> None:
        super().__init__(cfg, settings_for(cfg, self.name))
        self._cfg, self._envs = cfg, envs
        actions = envs.action_space if self._reads_actions else None
        self._inputs = RowInputs(envs.observation_space, self._device, actions, self.clip)
        self._fitted: dict[str, Any] | None = None  # what `_fit` found
        self._fingerprint: Mapping[str, Any] | None = None
        self._notices = Notices()
        if self._inputs.images and not self.takes_images:
            raise ConfigError(
                f"reward_model.type={self.name} measures distances between observations, which mean little between "
                "images. Use gail or red."
            )

    @cached_property
    def demonstrations(self) -> Dataset:
        return load_dataset(self._cfg.get("data") or {}, self._envs, needs_rewards=self.needs_rewards)

    @torch.enable_grad()
    def prepare(self) -> None:
        if self._fingerprint is not None:
            self.demonstrations.load_state_dict(self._fingerprint)
        if self._fitted is None:
            self._fingerprint = self.demonstrations.state_dict()
            self._inputs.count_rows(self.demonstrations.rows)
            self._fitted = self._fit()
        if self.demonstrations.rows.terminated.any():
            self._note_terminations()

    def update(self, batch: Any) -> dict[str, float]:
        """A model that has finished learning reports the loss that it ended with."""
        return {"loss": self.fitted["loss"]} if "loss" in self.fitted else {}

    @property
    def fitted(self) -> dict[str, Any]:
        if self._fitted is None:
            self.prepare()
        return self._fitted or {}

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "fitted": deepcopy(self._fitted), "demonstrations": self._fingerprint}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._fitted, self._fingerprint = deepcopy(state["fitted"]), state["demonstrations"]
        if self._fitted is not None:
            self._fitted.update(
                {name: self._here(each) for name, each in self._fitted.items() if torch.is_tensor(each)}
            )

    @property
    def _reads_actions(self) -> bool:
        return self.settings.actions

    @cached_property
    def _expert(self) -> Columns:
        return self._inputs.of(self.demonstrations.rows)

    def _features(self, rows: Any) -> Columns:
        """On the scale of the demonstrations."""
        if self._fitted is None:
            self.prepare()
        return self._inputs.of(rows)

    def _note_terminations(self) -> None:
        """A learner values what follows a termination at 0, so the reward's level matters too."""
        self._notices.warn(
            f"Episodes terminate here, and {self.name}'s reward {self.ending_bias}, whatever the demonstrator did. "
            "Use gail, which learns what an ending is worth, or episodes that only a time limit ends."
        )

    def _fit(self) -> dict[str, Any]:
        return {}

    def _parts(self) -> dict[str, Any]:
        return {**super()._parts(), "inputs": self._inputs.moments}

    def _new_clone(self) -> Any:
        settings = {"learn": {"learning_rate": _CLONE_LEARNING_RATE}}
        spaces = self._envs.observation_space, self._envs.action_space
        return BCPolicy(*spaces, settings, seed=self._seed, device=str(self._device), compile=False)

    def _trained(self, clone: Any) -> Any:
        """The clone, having learned to act as the demonstrator does."""
        rows = Columns({name: self.demonstrations.rows[name] for name in ("obs", "action")})
        for _ in range(self.settings.clone_updates):
            clone.learn_on_batch(take(rows, self._draw(len(self.demonstrations), _CLONE_BATCH)))
        return clone
