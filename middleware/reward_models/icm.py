"""The intrinsic curiosity module (Pathak 2017): a bonus for outcomes that a forward model did not expect."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from engine.data.columns import Columns
from engine.datasets.dataset import Dataset
from engine.envs.make import Envs
from middleware.reward_models.inputs import ActionFeatures
from middleware.reward_models.inverse import InverseModel
from middleware.reward_models.marks import reads, row_wise
from middleware.reward_models.novelty import Novelty
from middleware.reward_models.settings import IcmSettings, settings_for
from policies.networks.models import MLP

_COLUMNS = ("obs", "action", "next_obs")


class IcmRewardModel(Novelty):
    name = "icm"
    settings: IcmSettings

    def __init__(self, cfg: Mapping[str, Any], envs: Envs | Dataset) -> None:
        super().__init__(cfg, settings_for(cfg, self.name), envs.observation_space)
        self._action_space, self._actions = envs.action_space, ActionFeatures(envs.action_space, self.device)

    @row_wise
    @reads(*_COLUMNS)
    def compute_reward(self, rows: Columns) -> Tensor:
        return self._bonus(rows)

    @row_wise
    @reads(*_COLUMNS)
    def compute_loss(self, rows: Columns) -> Tensor:
        rows = self._read(rows)
        before, after = self._embedded(rows)
        inverse_loss, weight = self.networks.inverse.loss(before, after, rows.action), self.settings.forward_weight
        return (1 - weight) * inverse_loss + weight * self._surprise(before, after, rows)

    @row_wise
    @reads(*_COLUMNS)
    def _error(self, rows: Columns) -> Tensor:
        read = self._read(rows)
        return self._surprise(*self._embedded(read), read)

    def _surprise(self, before: Tensor, after: Tensor, rows: Columns) -> Tensor:
        """Both losses train the features, so their weights count. The target is detached, or it would shrink to 0."""
        predicted = self.networks.dynamics(torch.cat([before, rows.taken], dim=1))
        return 0.5 * (predicted - after.detach()).square().sum(1)

    def _embedded(self, rows: Columns) -> tuple[Tensor, Tensor]:
        return self.networks.inverse.embed(rows.obs), self.networks.inverse.embed(rows.next_obs)

    def _read(self, rows: Columns) -> Columns:
        seen = {name: self._inputs(rows[name]) for name in ("obs", "next_obs")}
        return Columns(seen, action=rows.action, taken=self._actions(rows.action))

    def make_networks(self) -> dict[str, nn.Module]:
        settings = self.settings
        dynamics = MLP([settings.features + self._actions.size, *settings.hidden_sizes, settings.features], "relu")
        return {"inverse": InverseModel(self._inputs, self._action_space, settings), "dynamics": dynamics}
