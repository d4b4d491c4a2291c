"""Random expert distillation (Wang 2019): pay for rows like those on which a predictor was trained, the expert's."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from engine.data.columns import Columns, select
from middleware.reward_models.demonstrated import Demonstrated
from middleware.reward_models.distillation import distillation_error, distillation_networks
from middleware.reward_models.marks import row_wise

_SAMPLE = 4096  # rows that the median is taken over


class RedRewardModel(Demonstrated):
    name = "red"

    @row_wise
    def compute_reward(self, rows: Columns) -> Tensor:
        return (-self.fitted["sharpness"] * distillation_error(self.networks, self.features(rows))).exp()

    def compute_loss(self, rows: Columns) -> Tensor:
        """Of the expert's features."""
        return distillation_error(self.networks, rows)

    def fit(self) -> dict[str, Any]:
        count = len(self.demonstrations)
        for _ in range(self.settings.updates):
            stats = self.learn_on_batch(select(self._expert, self.on_device(self._draw(count))))
        with torch.no_grad():
            sample = select(self._expert, self.on_device(self.rng.permutation(count)[:_SAMPLE]))
            median = distillation_error(self.networks, sample).median().item()
        return {**stats, "sharpness": -math.log(self.settings.median_reward) / max(median, 1e-12)}

    def make_networks(self) -> dict[str, nn.Module]:
        return distillation_networks(self._inputs, self.settings)
