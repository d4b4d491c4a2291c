"""Guided cost learning (Finn 2016): the cost under which the expert's episodes are the most likely ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.data.batch import Batch
from engine.data.columns import Columns, map_columns, row_count, select
from engine.data.transfers import copied, to_host
from engine.datasets.dataset import Dataset
from engine.envs.make import Envs
from engine.envs.masks import has_mask
from engine.errors import ConfigError
from middleware.reward_models.demonstrated import Demonstrated
from middleware.reward_models.inputs import InputNetwork
from middleware.reward_models.marks import row_wise, takes_columns
from middleware.reward_models.streams import EpisodeStates, converted, flags_of, rows_at
from policies.networks.joint import distribution_for
from policies.networks.masks import mask_of


def likelihood_loss(expert_costs: Tensor, sampled_costs: Tensor, log_q: Tensor) -> Tensor:
    """One figure for each episode. The sampled ones, drawn with probability q, estimate the partition function."""
    return expert_costs.mean() + (-sampled_costs - log_q).logsumexp(0) - math.log(len(log_q))


class GuidedCostRewardModel(Demonstrated):
    name = "guided-cost"
    ending_bias = "is minus a cost, so it pays for ending an episode early"

    def __init__(self, cfg: Mapping[str, Any], envs: Envs | Dataset) -> None:
        super().__init__(cfg, envs)
        self._unfinished = EpisodeStates(list)
        self._sampled: list[Columns] = []  # the latest whole episodes: each row's features and log_q

    @torch.no_grad()
    def observe(self, trajectories: Batch) -> None:
        fragment = self.on_device(trajectories)
        flags = to_host(flags_of(fragment))
        if not (valid := flags["valid"]).any():
            return
        if flags["terminated"].any():  # the demonstrator may never have
            self._note_terminations()
        rows = rows_at(fragment, np.nonzero(valid.T)[::-1], valid.shape)  # in the order of the visits
        left = Columns(self.features(rows), log_q=self._log_prob(rows))

        def visit(pieces: list[Columns], times: np.ndarray, env: int, ends: bool) -> list[Columns]:
            nonlocal left
            pieces, left = [*pieces, copied(select(left, slice(len(times))))], select(left, slice(len(times), None))
            if ends:
                self._sampled = [*self._sampled, _joined(pieces)][-self.settings.recent_episodes :]
            return pieces

        self._unfinished.advance(flags, visit)

    @row_wise
    def compute_reward(self, rows: Columns) -> Tensor:
        """Minus the cost, and the entropy that the method asks the policy to maximise with it."""
        reward, weight = -self._cost(self.features(rows)), self.settings.entropy_weight
        return reward - weight * self._log_prob(rows) if weight else reward

    @takes_columns
    def update(self, batch: Batch) -> dict[str, float]:
        if not self._sampled:
            return {}
        losses = [self.optimize(self._loss()) for _ in range(self.settings.updates)]  # no two have the same shapes
        return {"loss": fmean(torch.stack(losses).tolist())}

    def state_dict(self) -> dict[str, Any]:
        unfinished = _each_piece(to_host, self._unfinished.state_dict())
        return {**super().state_dict(), "sampled": list(map(to_host, self._sampled)), "unfinished": unfinished}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._sampled = list(map(self.on_device, state["sampled"]))
        self._unfinished.load_state_dict(_each_piece(self.on_device, state["unfinished"]))

    def _loss(self) -> Tensor:
        bounds, log_q = self.fitted["bounds"], self.fitted["log_q"]
        expert = [
            select(Columns(self._expert, log_q=log_q), slice(*bounds[index : index + 2]))
            for index in self._draw(len(bounds) - 1).tolist()
        ]
        costs, log_q = self._totals([*expert, *(self._sampled[index] for index in self._draw(len(self._sampled)))])
        return likelihood_loss(costs[: len(expert)], costs, log_q)

    def _totals(self, episodes: Sequence[Columns]) -> tuple[Tensor, Tensor]:
        rows, lengths = _joined(episodes), [row_count(episode) for episode in episodes]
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

    def fit(self) -> dict[str, Any]:
        """The expert's own probabilities are unknown, so a clone's stand in for them."""
        clone, log_q = self._trained(self._new_clone()), []
        with torch.no_grad():
            for rows in map(self.on_device, self.demonstrations.episodes()):
                log_q.append(clone.distribution(rows["obs"]).log_prob(rows["action"]))
        return {"log_q": torch.cat(log_q), "bounds": np.cumsum([0, *map(len, log_q)])}

    def make_networks(self) -> dict[str, nn.Module]:
        return {"cost": InputNetwork(self._inputs, [*self.settings.hidden_sizes, 1])}


def _joined(parts: Sequence[Columns]) -> Columns:
    return map_columns(lambda *columns: torch.cat(columns), *parts)


def _each_piece(convert: Callable[[Columns], Columns], unfinished: Mapping[str, Any]) -> dict[str, Any]:
    return converted(lambda pieces: list(map(convert, pieces)), unfinished)
