"""Never Give Up (Badia 2020): a bonus for what is new in this episode, raised where it is new in the whole run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.data.batch import Batch
from engine.data.columns import Columns
from engine.data.moments import RunningMoments
from engine.data.transfers import take_rows, to_host
from engine.datasets.dataset import Dataset
from engine.envs.make import Envs
from middleware.reward_models.distances import nearest_earlier, squared_distances
from middleware.reward_models.distillation import distillation_error, distillation_networks
from middleware.reward_models.inputs import Inputs
from middleware.reward_models.inverse import InverseModel
from middleware.reward_models.learned import LearnedRewardModel
from middleware.reward_models.marks import reads, row_wise
from middleware.reward_models.scales import Scale
from middleware.reward_models.settings import settings_for
from middleware.reward_models.streams import EpisodeStates, converted, rows_at

_KERNEL_WIDTH, _PSEUDO_COUNT = 1e-4, 1e-3
_SAME_PLACE = 0.008  # embeddings drift as they train, so distances this small count as 0


def episodic_bonus(distances: np.ndarray, usual: float) -> float:
    """From the squared distances to the nearest earlier embeddings, and the running mean of such distances."""
    if not len(distances):
        return 0.0
    scaled = np.maximum(distances / max(usual, 1e-12) - _SAME_PLACE, 0)
    return 1 / (np.sqrt(np.sum(_KERNEL_WIDTH / (scaled + _KERNEL_WIDTH))) + _PSEUDO_COUNT)


class NguRewardModel(LearnedRewardModel):
    name = "ngu"
    records_columns = True

    def __init__(self, cfg: Mapping[str, Any], envs: Envs | Dataset) -> None:
        self.settings = settings_for(cfg, self.name)
        super().__init__(cfg, self.settings.learning_rate)
        self._inputs, self._action_space = Inputs(envs.observation_space, self.device), envs.action_space
        self.batch_size = self.settings.batch_size
        self._errors, self._distances = Scale((), self.device), RunningMoments()
        self._memories = EpisodeStates(lambda: np.zeros((0, self.settings.features), np.float32))
        self._memories_on_device = EpisodeStates(lambda: torch.zeros(0, self.settings.features, device=self.device))

    @torch.no_grad()
    def observe(self, trajectories: Batch) -> dict[str, np.ndarray]:
        """The episodic term depends on the steps before, so it is worked out here and kept with the row.

        A device searches for the neighbours. The host has the running mean that scales them, one step after another.
        """
        fragment = self.on_device(trajectories)
        flags = self._inputs.count_fragment(fragment)
        valid = flags["valid"]
        seen = self._inputs(rows_at(fragment["next_obs"], valid.nonzero(), valid.shape))
        found = Columns(error=distillation_error(self.networks, seen), embedding=self.networks.inverse.embed(seen))
        if self.device.type != "cpu" and valid.any():
            found["candidates"] = self._candidates(found.embedding, flags)
        found = to_host(found)
        candidates = iter(found.get("candidates", ()))
        self._errors.update(found["error"])
        embeddings = np.zeros((*valid.shape, self.settings.features), np.float32)
        embeddings[valid] = found["embedding"]
        bonus = np.zeros(valid.shape, np.float32)

        def visit(memory: np.ndarray, times: np.ndarray, env: int, ends: bool) -> np.ndarray:
            earlier, memory = len(memory), np.concatenate([memory, embeddings[times, env]])
            nearest = [
                self._nearest(memory[:row], memory[row], next(candidates, None)) for row in range(earlier, len(memory))
            ]
            self._distances.update(np.concatenate(nearest))
            bonus[times, env] = [episodic_bonus(each, float(self._distances.mean)) for each in nearest]
            return memory[-self.settings.memory_size :]

        self._memories.advance(flags, visit)
        return {"episodic_bonus": bonus}

    @row_wise
    @reads("next_obs", "episodic_bonus")
    def compute_reward(self, rows: Columns) -> Tensor:
        error = distillation_error(self.networks, self._inputs(rows["next_obs"]))
        lifelong = 1 + (error - self._errors.centre.float()) / self._errors.spread.float()
        return rows["episodic_bonus"] * lifelong.clamp(1, self.settings.lifelong_cap)

    @row_wise
    @reads("obs", "action", "next_obs")
    def compute_loss(self, rows: Columns) -> Tensor:
        inverse, before, after = self.networks.inverse, self._inputs(rows["obs"]), self._inputs(rows["next_obs"])
        inverse_loss = inverse.loss(inverse.embed(before), inverse.embed(after), rows["action"])
        return inverse_loss + distillation_error(self.networks, after)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self.device.type != "cpu":
            self._memories_on_device.load_state_dict(converted(self.on_device, state["memories"]))

    def _candidates(self, embeddings: Tensor, flags: Columns) -> Tensor:
        """For each row, in the order of the visits, the places in its episode's memory that may be its neighbours.

        There are twice as many as are needed, so that the device's rounding does not choose among them.
        """
        valid, settings, found = flags["valid"], self.settings, []
        left = take_rows(embeddings, (valid.cumsum() - 1).reshape(valid.shape).T[valid.T])

        def visit(memory: Tensor, times: np.ndarray, env: int, ends: bool) -> Tensor:
            nonlocal left
            earlier, memory, left = len(memory), torch.cat([memory, left[: len(times)]]), left[len(times) :]
            found.append(nearest_earlier(memory, earlier, 2 * settings.neighbours, settings.memory_size))
            return memory[-settings.memory_size :]

        self._memories_on_device.advance(flags, visit)
        return torch.cat(found).int()

    def _nearest(self, memory: np.ndarray, embedding: np.ndarray, candidates: np.ndarray | None) -> np.ndarray:
        searched = memory[-self.settings.memory_size :] if candidates is None else memory[candidates[candidates >= 0]]
        return np.sort(squared_distances(searched, embedding))[: self.settings.neighbours]

    def make_networks(self) -> dict[str, nn.Module]:
        inverse = InverseModel(self._inputs, self._action_space, self.settings)
        return {**distillation_networks(self._inputs, self.settings), "inverse": inverse}

    def saved_parts(self) -> dict[str, Any]:
        moments = {"observations": self._inputs.moments, "errors": self._errors, "distances": self._distances}
        return {**super().saved_parts(), **moments, "memories": self._memories}
