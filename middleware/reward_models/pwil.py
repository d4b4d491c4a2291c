"""Primal Wasserstein imitation (Dadashi 2021): pay for steps that lie near expert rows not yet used in this episode."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data.batch import Batch
from engine.data.columns import Columns
from engine.data.transfers import to_host
from engine.datasets.dataset import Dataset
from engine.devices import widest_float
from engine.envs.make import Envs
from middleware.reward_models.demonstrated import Demonstrated
from middleware.reward_models.distances import distances_between
from middleware.reward_models.streams import EpisodeStates, converted, flags_of, rows_at


def transport_cost(distances: Tensor, mass: Tensor, share: Tensor) -> Tensor:
    """Take each episode's `share` out of its `mass`, nearest first. The tensors are [episodes(, atoms)].

    What is lacking, past the horizon, costs the furthest distance.
    """
    distances, order = distances.sort(dim=1, stable=True)
    so_far = mass.clamp(min=0).gather(1, order).cumsum(1).minimum(share[:, None])
    taken = so_far.diff(prepend=torch.zeros_like(so_far[:, :1]))
    mass -= torch.zeros_like(mass).scatter(1, order, taken)
    return (taken * distances).sum(1) + (share - so_far[:, -1]) * distances[:, -1]


class PwilRewardModel(Demonstrated):
    name = "pwil"
    records_columns = True
    takes_images = False
    clip = math.inf

    def __init__(self, cfg: Mapping[str, Any], envs: Envs | Dataset) -> None:
        super().__init__(cfg, envs)
        self._masses = EpisodeStates(lambda: self._whole_mass)

    def observe(self, trajectories: Batch) -> dict[str, np.ndarray]:
        """A step's reward depends on those before it, so it is worked out here and kept with the row."""
        fragment, settings, horizon = self.on_device(trajectories), self.settings, self.fitted["horizon"]
        flags = to_host(flags_of(fragment))
        if not (valid := flags["valid"]).any():
            return {"pwil_reward": np.zeros(valid.shape, np.float32)}
        points = self.features(rows_at(fragment, valid.nonzero(), valid.shape)).vector
        places = (valid.cumsum() - 1).reshape(valid.shape)  # an invalid row has another's point, and no share
        steps = self.on_device(Columns(place=places, share=valid / horizon, ends=flags.terminated | flags.truncated))
        mass, costs = torch.stack(self._masses.before(flags)), []
        for place, share, ends in zip(steps.place, steps.share, steps.ends, strict=True):
            costs.append(transport_cost(distances_between(points[place], self._atoms), mass, share))
            mass = self._whole_mass.where(ends[:, None], mass)
        self._masses.keep(flags, mass)
        reward = settings.scale * (-settings.sharpness * horizon * torch.stack(costs) / points.shape[1] ** 0.5).exp()
        return {"pwil_reward": to_host(reward.float()) * valid}

    def estimate(self, batch: Batch) -> Any:
        return batch["pwil_reward"]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "masses": converted(to_host, self._masses.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._masses.load_state_dict(converted(self.on_device, state["masses"]))

    @cached_property
    def _atoms(self) -> Tensor:
        return self.on_device(self.fitted["atoms"])

    @cached_property
    def _whole_mass(self) -> Tensor:
        count = len(self._atoms)
        return torch.full((count,), 1 / count, dtype=widest_float(self.device), device=self.device)

    def fit(self) -> dict[str, Any]:
        rows = np.sort(self.rng.permutation(len(self.demonstrations))[: self.settings.expert_rows])
        longest = max(len(episode.reward) for episode in self.demonstrations.episodes())
        return {"atoms": to_host(self._expert.vector)[rows], "horizon": self.settings.horizon or longest}
