"""What the agent is paid before the first labels: the spread of the states that it visits (Lee 2021)."""

import math

import torch
from gymnasium import Space
from torch import Tensor

from engine.data.columns import Columns
from engine.data.transfers import to_device
from engine.seeding import seeded_weights
from middleware.reward_models.inputs import InputNetwork, RowInputs
from middleware.reward_models.samples import EvenSample

_REMEMBERED, _NEIGHBOURS, _FEATURES = 512, 5, 32


class StateEntropy:
    """A row is paid the distance from its `next_obs` to the fifth nearest of those `visited`, over its batch's mean.

    Each number is measured in its own deviations. Images go through a random network first (Seo 2021).
    """

    def __init__(self, observation_space: Space, device: torch.device, seed: int) -> None:
        self.visited, self._device = EvenSample(_REMEMBERED), device
        self._inputs = RowInputs(observation_space, device, clip=math.inf)
        with seeded_weights(seed, "state entropy"):
            self._encoder = InputNetwork(self._inputs, [_FEATURES]).to(device) if self._inputs.images else None

    def visit(self, rows: Columns) -> None:
        self.visited.add(Columns(point=self._points(rows)))

    def estimate(self, rows: Columns) -> Tensor:
        points = self._points(rows)
        visited = to_device(self.visited.rows().point, self._device) if len(self.visited) else points
        spread = visited.std(0, correction=0)
        spread = spread.where(spread > 1e-6, 1)
        distances = torch.cdist(points / spread, visited / spread)
        reach = distances.topk(min(_NEIGHBOURS, len(visited)), largest=False).values[:, -1].float()
        return reach / (reach.mean() + 1e-8)

    @torch.no_grad()
    def _points(self, rows: Columns) -> Tensor:
        features = self._inputs.of(rows)
        return features.vector if self._encoder is None else self._encoder(features)
