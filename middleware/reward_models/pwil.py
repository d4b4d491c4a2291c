"""Primal Wasserstein imitation (Dadashi 2021): pay for steps that lie near expert rows not yet used in this episode."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from engine.data.batch import Batch
from engine.data.columns import select
from engine.data.transfers import to_host
from middleware.reward_models.demonstrated import Demonstrated
from middleware.reward_models.streams import EpisodeStates


def transport_cost(distances: np.ndarray, mass: np.ndarray, share: float) -> float:
    """Take `share` out of `mass`, nearest first. What is lacking, past the horizon, costs the furthest distance."""
    left = np.flatnonzero(mass > 0)
    order = left[np.argsort(distances[left], kind="stable")]
    taken = np.diff(np.minimum(np.cumsum(mass[order]), share), prepend=0)
    mass[order] -= taken
    return float(taken @ distances[order] + (share - taken.sum()) * distances.max())


class PwilRewardModel(Demonstrated):
    name = "pwil"
    records_columns = True
    takes_images = False
    stays_on_host = True  # each step sorts what the one before has left
    clip = math.inf

    def __init__(self, cfg: Mapping[str, Any], envs: Any) -> None:
        super().__init__(cfg, envs)
        self._masses = EpisodeStates(lambda: np.full(len(self.fitted["atoms"]), 1 / len(self.fitted["atoms"])))

    def observe(self, trajectories: Batch) -> dict[str, np.ndarray]:
        """A step's reward depends on those before it, so it is worked out here and kept with the row."""
        fragment, settings = to_host(trajectories), self.settings
        atoms, horizon = self.fitted["atoms"], self.fitted["horizon"]
        reward = np.zeros(fragment["valid"].shape, np.float32)

        def visit(mass: np.ndarray, times: np.ndarray, env: int, ends: bool) -> np.ndarray:
            for time, point in zip(times, self._features(select(fragment, (times, env))).vector.numpy(), strict=True):
                cost = transport_cost(np.linalg.norm(atoms - point, axis=1), mass, 1 / horizon)
                reward[time, env] = settings.scale * math.exp(-settings.sharpness * horizon * cost / len(point) ** 0.5)
            return mass

        self._masses.advance(fragment, visit)
        return {"pwil_reward": reward}

    def estimate(self, batch: Batch) -> Any:
        return batch["pwil_reward"]

    def _fit(self) -> dict[str, Any]:
        rows = np.sort(self._rng.permutation(len(self.demonstrations))[: self.settings.expert_rows])
        longest = max(len(episode.reward) for episode in self.demonstrations.episodes())
        return {"atoms": self._expert.vector.numpy()[rows], "horizon": self.settings.horizon or longest}

    def _parts(self) -> dict[str, Any]:
        return {**super()._parts(), "masses": self._masses}
