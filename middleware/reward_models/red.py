"""Random expert distillation (Wang 2019): pay for rows like those on which a predictor was trained, the expert's."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from engine.data.batch import Batch
from engine.data.columns import select
from middleware.reward_models.demonstrated import Demonstrated
from middleware.reward_models.distillation import distillation_error, distillation_networks

_SAMPLE = 4096  # rows that the median is taken over


class RedRewardModel(Demonstrated):
    name = "red"

    @torch.no_grad()
    def estimate(self, batch: Batch) -> Tensor:
        return (-self.fitted["sharpness"] * distillation_error(self.networks, self._features(batch))).exp()

    def _fit(self) -> dict[str, Any]:
        count = len(self.demonstrations)
        for _ in range(self.settings.updates):
            loss = self._step(distillation_error(self.networks, select(self._expert, self._draw(count))).mean())
        with torch.no_grad():
            sample = select(self._expert, torch.from_numpy(self._rng.permutation(count)[:_SAMPLE]))
            median = distillation_error(self.networks, sample).median().item()
        return {"loss": loss, "sharpness": -math.log(self.settings.median_reward) / max(median, 1e-12)}

    def _make_networks(self) -> dict[str, nn.Module]:
        return distillation_networks(self._inputs, self.settings)
