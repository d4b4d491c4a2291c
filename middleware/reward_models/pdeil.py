"""Imitation by probability density estimation (Liu 2020): pay for the expert's actions in the expert's states."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.distributions import MultivariateNormal

from engine.data.batch import Batch
from engine.data.columns import Columns, select
from engine.envs.spaces import leaf_spaces
from middleware.reward_models.demonstrated import Demonstrated


def gaussian_fit(points: Tensor, ridge: float) -> dict[str, Tensor]:
    points = points.double()
    covariance = points.T.cov(correction=0).reshape(points.shape[1], -1)
    return {"mean": points.mean(0), "covariance": covariance + ridge * torch.eye(points.shape[1])}


def log_density(fit: Mapping[str, Tensor], points: Tensor) -> Tensor:
    """A fit with more components than the points have is marginalised over the last ones."""
    size = points.shape[1]
    gaussian = MultivariateNormal(fit["mean"][:size], fit["covariance"][:size, :size], validate_args=False)
    return gaussian.log_prob(points.double())


class PdeilRewardModel(Demonstrated):
    """The expert's density of (s, a), over a mix of the expert's and the policy's densities of s.

    States are Gaussian. Box actions are so jointly with them, and other actions have a classifier.
    """

    name = "pdeil"
    takes_images = False
    stays_on_host = True  # its densities need float64
    clip = math.inf

    def __init__(self, cfg: Mapping[str, Any], envs: Any) -> None:
        super().__init__(cfg, envs)
        self._recent = np.zeros((0, self._state_size), np.float32)

    def observe(self, trajectories: Batch) -> None:
        fragment = self._here(trajectories)
        states = self._features(select(fragment, fragment["valid"])).vector[:, : self._state_size]
        self._recent = np.concatenate([self._recent, states.numpy()])[-self.settings.recent_rows :]
        self.fitted["policy"] = gaussian_fit(torch.from_numpy(self._recent), self.settings.ridge)

    def _estimate(self, rows: Columns) -> Tensor:
        fitted, share = self.fitted, self.settings.expert_share
        pairs = self._features(rows).vector
        expert, own = (log_density(fitted[whose], pairs[:, : self._state_size]) for whose in ("expert", "policy"))
        if self._classifier is None:
            joint = log_density(fitted["expert"], pairs)
        else:
            joint = expert + self._classifier.distribution(rows["obs"]).log_prob(rows["action"])
        return (joint - torch.logaddexp(expert + math.log(share), own + math.log(1 - share))).exp().float()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "recent": self._recent.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._recent = np.array(state["recent"])

    @property
    def _reads_actions(self) -> bool:
        return True

    @cached_property
    def _state_size(self) -> int:
        return spaces.flatdim(self._envs.observation_space)

    @cached_property
    def _classifier(self) -> Any:
        continuous = all(isinstance(leaf, spaces.Box) for _, leaf in leaf_spaces(self._envs.action_space))
        return None if continuous else self._new_clone()

    def _fit(self) -> dict[str, Any]:
        if self._classifier is not None:
            self._trained(self._classifier)
        expert = gaussian_fit(self._expert.vector, self.settings.ridge)
        return {"expert": expert, "policy": expert, "loss": -log_density(expert, self._expert.vector).mean().item()}

    def _parts(self) -> dict[str, Any]:
        return {**super()._parts(), **({} if self._classifier is None else {"classifier": self._classifier.model})}
