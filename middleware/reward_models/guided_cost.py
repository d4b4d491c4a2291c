"""Guided cost learning (Finn 2016): the cost under which the expert's episodes are the most likely ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.data.batch import Batch, to_arrays, to_tensors
from engine.data.columns import Columns, concatenate, row_count, select
from engine.envs.masks import has_mask
from engine.errors import ConfigError
from middleware.reward_models.demonstrated import Demonstrated
from middleware.reward_models.inputs import InputNetwork
from middleware.reward_models.streams import EpisodeStates
from policies.networks.joint import distribution_for
from policies.networks.masks import mask_of


def likelihood_loss(expert_costs: Tensor, sampled_costs: Tensor, log_q: Tensor) -> Tensor:
    """One figure for each episode. The sampled ones, drawn with probability q, estimate the partition function."""
    return expert_costs.mean() + (-sampled_costs - log_q).logsumexp(0) - math.log(len(log_q))


class GuidedCostRewardModel(Demonstrated):
    name = "guided-cost"

    def __init__(self, cfg: Mapping[str, Any], envs: Any) -> None:
        super().__init__(cfg, envs)
        self._unfinished = EpisodeStates(list)
        self._sampled: list[Columns] = []  # the latest whole episodes: each row's features and log_q

    @torch.no_grad()
    def observe(self, trajectories: Batch) -> None:
        fragment = to_arrays(trajectories)

        def visit(pieces: list[Any], times: np.ndarray, env: int, ends: bool) -> list[Any]:
            rows = to_tensors(select(fragment, (times, env)))
            pieces = [*pieces, to_arrays(Columns(self._features(rows), log_q=self._log_prob(rows)))]
            if ends:
                self._sampled = [*self._sampled, concatenate(pieces)][-self.settings.recent_episodes :]
            return pieces

        self._unfinished.advance(fragment, visit)

    @torch.no_grad()
    def estimate(self, batch: Batch) -> Tensor:
        """Minus the cost, and the entropy that the method asks the policy to maximise with it."""
        rows = to_tensors(batch)
        reward, weight = -self._cost(self._features(rows)), self.settings.entropy_weight
        return reward - weight * self._log_prob(rows) if weight else reward

    def update(self, batch: Batch) -> dict[str, float]:
        if not self._sampled:
            return {}
        return {"loss": float(np.mean([self._step(self._loss()) for _ in range(self.settings.updates)]))}

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "sampled": list(self._sampled)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._sampled = [to_arrays(episode) for episode in state["sampled"]]

    def _loss(self) -> Tensor:
        bounds, log_q = self.fitted["bounds"], self.fitted["log_q"]
        expert = [
            to_arrays(select(Columns(self._expert, log_q=log_q), slice(*bounds[index : index + 2])))
            for index in self._draw(len(bounds) - 1).tolist()
        ]
        costs, log_q = self._totals([*expert, *(self._sampled[index] for index in self._draw(len(self._sampled)))])
        return likelihood_loss(costs[: len(expert)], costs, log_q)

    def _totals(self, episodes: Sequence[Columns]) -> tuple[Tensor, Tensor]:
        rows, lengths = to_tensors(concatenate(episodes)), [row_count(episode) for episode in episodes]
        costs, log_q = ([part.sum() for part in each.split(lengths)] for each in (self._cost(rows), rows.log_q))
        return torch.stack(costs), torch.stack(log_q)

    def _cost(self, features: Columns) -> Tensor:
        return self.settings.cost_limit * self.networks.cost(features).squeeze(1).sigmoid()

    def _log_prob(self, rows: Columns) -> Tensor:
        if "behaviour" not in rows:
            raise ConfigError(
                "guided-cost needs the probability of each action, and this policy records none. Use ppo or a2c."
            )
        space = self._envs.action_space
        distribution = distribution_for(space)(rows["behaviour"], space)
        if has_mask(self._envs.observation_space):
            distribution.masked(mask_of(rows["obs"]))
        return distribution.log_prob(rows["action"])

    def _fit(self) -> dict[str, Any]:
        """The expert's own probabilities are unknown, so a clone's stand in for them."""
        clone, log_q = self._trained(self._new_clone()), []
        with torch.no_grad():
            for rows in map(to_tensors, self.demonstrations.episodes()):
                log_q.append(clone.distribution(rows["obs"]).log_prob(rows["action"]))
        return {"log_q": torch.cat(log_q), "bounds": np.cumsum([0, *map(len, log_q)])}

    def _make_networks(self) -> dict[str, nn.Module]:
        return {"cost": InputNetwork(self._inputs, [*self.settings.hidden_sizes, 1])}

    def _parts(self) -> dict[str, Any]:
        return {**super()._parts(), "unfinished": self._unfinished}
