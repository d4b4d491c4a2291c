"""Features that learn to tell which action was taken, and so leave out what the agent cannot affect (Pathak 2017)."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from middleware.reward_models.inputs import InputNetwork, Inputs
from policies.networks.joint import distribution_for
from policies.networks.models import MLP
from policies.networks.outputs import ActionOutputs


class InverseModel(nn.Module):
    def __init__(self, inputs: Inputs, action_space: Space, settings: Any) -> None:
        super().__init__()
        self.action_space, self.outputs = action_space, ActionOutputs(action_space).requires_grad_(False)
        self.embed = InputNetwork(inputs, [*settings.hidden_sizes, settings.features])
        self.head = MLP([2 * settings.features, *settings.hidden_sizes[-1:], self.outputs.size], "relu")

    def loss(self, before: Tensor, after: Tensor, action: Tensor) -> Tensor:
        """-log p(action) for each row. A Gaussian's deviation is fixed, which makes it a squared error."""
        outputs = self.outputs(self.head(torch.cat([before, after], dim=1)))
        return -distribution_for(self.action_space)(outputs, self.action_space).log_prob(action)
