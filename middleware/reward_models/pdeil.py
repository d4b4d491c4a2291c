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
from engine.data.columns import Columns
from engine.data.transfers import to_host
from engine.datasets.dataset import Dataset
from engine.envs.make import Envs
from engine.envs.spaces import leaf_spaces
from middleware.reward_models.demonstrated import Demonstrated
from middleware.reward_models.streams import rows_at


def gaussian_fit(points: Tensor, ridge: float) -> dict[str, Tensor]:
    mean = points.double().mean(0)
    covariance = (points - mean).T @ (points - mean) / len(points)  # torch.cov would wait for a device
    return {"mean": mean, "covariance": covariance + ridge * torch.eye(len(mean), device=mean.device)}


def log_density(fit: Mapping[str, Tensor], points: Tensor) -> Tensor:
    """A fit with more components than the points have is marginalised over the last ones."""
    size = points.shape[1]
    root = torch.linalg.cholesky_ex(fit["covariance"][:size, :size]).L  # to check it is to wait; the ridge sees to it
    return MultivariateNormal(fit["mean"][:size], scale_tril=root, validate_args=False).log_prob(points.double())


class PdeilRewardModel(Demonstrated):
    """The expert's density of (s, a), over a mix of the expert's and the policy's densities of s.

    States are Gaussian. Box actions are so jointly with them, and other actions have a classifier.
    """

    name = "pdeil"
    takes_images = False
    needs_float64 = True  # a covariance of states far from the expert's has no root in float32
    clip = math.inf
    compile = False  # its fit to the policy is made anew for each fragment

    def __init__(self, cfg: Mapping[str, Any], envs: Envs | Dataset) -> None:
        super().__init__(cfg, envs)
        self._recent = torch.zeros(0, self._state_size, device=self.device)

    def observe(self, trajectories: Batch) -> None:
        fragment = self.on_device(trajectories)
        valid = to_host(fragment["valid"])
        states = self.features(rows_at(fragment, valid.nonzero(), valid.shape)).vector[:, : self._state_size]
        self._recent = torch.cat([self._recent, states])[-self.settings.recent_rows :]
        self.fitted["policy"] = gaussian_fit(self._recent, self.settings.ridge)

    def compute_reward(self, rows: Columns) -> Tensor:
        fitted, share = self.fitted, self.settings.expert_share
        pairs = self.features(rows).vector
        expert, own = (log_density(fitted[whose], pairs[:, : self._state_size]) for whose in ("expert", "policy"))
        if self._classifier is None:
            joint = log_density(fitted["expert"], pairs)
        else:
            joint = expert + self._classifier.distribution(rows["obs"]).log_prob(rows["action"])
        return (joint - torch.logaddexp(expert + math.log(share), own + math.log(1 - share))).exp().float()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "recent": to_host(self._recent).copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._recent = self.on_device(np.array(state["recent"]))
        if self._fitted is not None:
            self._fitted.update({whose: self.on_device(self._fitted[whose]) for whose in ("expert", "policy")})

    @cached_property
    def _state_size(self) -> int:
        return spaces.flatdim(self._envs.observation_space)

    @cached_property
    def _classifier(self) -> Any:
        continuous = all(isinstance(leaf, spaces.Box) for _, leaf in leaf_spaces(self._envs.action_space))
        return None if continuous else self._new_clone()

    def fit(self) -> dict[str, Any]:
        if self._classifier is not None:
            self._trained(self._classifier)
        expert = gaussian_fit(self._expert.vector, self.settings.ridge)
        return {"expert": expert, "policy": expert, "loss": -log_density(expert, self._expert.vector).mean().item()}

    def saved_parts(self) -> dict[str, Any]:
        return {**super().saved_parts(), **({} if self._classifier is None else {"classifier": self._classifier.model})}
