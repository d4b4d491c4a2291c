"""Random expert distillation (Wang 2019): pay for rows like those on which a predictor was trained, the expert's."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.data.columns import Columns, select
from middleware.reward_models.demonstrated import Demonstrated
from middleware.reward_models.distillation import distillation_error, distillation_networks

_SAMPLE = 4096  # rows that the median is taken over


class RedRewardModel(Demonstrated):
    name = "red"

    def compute_reward(self, rows: Columns) -> Tensor:
        return (-self.fitted["sharpness"] * distillation_error(self.networks, self.features(rows))).exp()

    def fit(self) -> dict[str, Any]:
        count = len(self.demonstrations)
        for rows in self.on_device(np.stack([self._draw(count) for _ in range(self.settings.updates)])):
            loss = self.optimize(distillation_error(self.networks, select(self._expert, rows)).mean())
        with torch.no_grad():
            sample = select(self._expert, self.on_device(self.rng.permutation(count)[:_SAMPLE]))
            median = distillation_error(self.networks, sample).median().item()
        return {"loss": loss.item(), "sharpness": -math.log(self.settings.median_reward) / max(median, 1e-12)}

    def make_networks(self) -> dict[str, nn.Module]:
        return distillation_networks(self._inputs, self.settings)
