"""What the built-in imitation models share: their settings, a warning about endings, and cloning the demonstrator."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from engine.data.columns import Columns, take
from engine.datasets.dataset import Dataset
from engine.envs.make import Envs
from engine.errors import ConfigError
from engine.notices import Notices
from middleware.reward_models.imitation import ImitationRewardModel
from middleware.reward_models.settings import settings_for
from policies.core.built import BuiltPolicy
from policies.offline.marwil import BCPolicy

_CLONE_LEARNING_RATE, _CLONE_BATCH = 3e-3, 256


class Demonstrated(ImitationRewardModel):
    takes_images: ClassVar[bool] = True
    ending_bias: ClassVar[str] = "is always positive, so it pays for not ending an episode"

    def __init__(self, cfg: Mapping[str, Any], envs: Envs | Dataset) -> None:
        self.settings = settings_for(cfg, self.name)
        super().__init__(cfg, envs, **self.settings.model_dump(include={"learning_rate", "actions"}))
        self._notices, self.batch_size = Notices(), getattr(self.settings, "batch_size", self.batch_size)
        if self._inputs.images and not self.takes_images:
            raise ConfigError(
                f"reward_model.type={self.name} measures distances between observations, which mean little between "
                "images. Use gail or red."
            )

    def prepare(self) -> None:
        super().prepare()
        if self.demonstrations.rows.terminated.any():
            self._note_terminations()

    @cached_property
    def _expert(self) -> Columns:
        return self._inputs.of(self.demonstrations.rows)

    def _note_terminations(self) -> None:
        """A learner values what follows a termination at 0, so the reward's level matters too."""
        self._notices.warn(
            f"Episodes terminate here, and {self.name}'s reward {self.ending_bias}, whatever the demonstrator did. "
            "Use gail, which learns what an ending is worth, or episodes that only a time limit ends."
        )

    def _draw(self, count: int, size: int | None = None) -> np.ndarray:
        """The numbers of a minibatch of rows."""
        return self.rng.integers(count, size=size or self.settings.batch_size)

    def _new_clone(self) -> BuiltPolicy:
        settings = {"learn": {"learning_rate": _CLONE_LEARNING_RATE}}
        spaces = self._envs.observation_space, self._envs.action_space
        return BCPolicy(*spaces, settings, seed=self._seed, device=str(self.device), compile=False)

    def _trained(self, clone: BuiltPolicy) -> BuiltPolicy:
        """The clone, having learned to act as the demonstrator does."""
        rows = Columns({name: self.demonstrations.rows[name] for name in ("obs", "action")})
        for _ in range(self.settings.clone_updates):
            clone.learn_on_batch(take(rows, self._draw(len(self.demonstrations), _CLONE_BATCH)))
        return clone
