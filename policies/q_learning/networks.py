"""The Q-networks of distributional DQN and of R2D2."""

from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from policies.networks.layers import CRITIC_GAIN
from policies.networks.models import MLP, QNetwork, dueling_sum
from policies.networks.recurrent import CELLS
from policies.networks.settings import MemoryModelSettings, ModelSettings
from policies.networks.shared_trunk import Recurrent, Trunk
from policies.q_learning.settings import SupportSettings


class DistributionalQNetwork(QNetwork):
    """For each action, a probability for each return in `support` (Bellemare 2017). `forward` gives their means."""

    support: Tensor

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        settings: ModelSettings,
        dueling: bool,
        noise_scale: float | None,
        support: SupportSettings,
    ) -> None:
        super().__init__(observation_space, action_space, settings, dueling, noise_scale, support.atoms)
        self.register_buffer("support", torch.linspace(support.low, support.high, support.atoms), persistent=False)

    def logits(self, obs: Any, noise: Tensor | None = None) -> Tensor:
        """[B, actions, atoms]."""
        return super().forward(obs, noise)

    def means(self, logits: Tensor) -> Tensor:
        return (logits.softmax(-1) * self.support).sum(-1)

    def forward(self, obs: Any, noise: Tensor | None = None) -> Tensor:
        return self.means(self.logits(obs, noise))


class RecurrentQNetwork(Recurrent):
    """`forward` takes what `remember` gives to a Q-value for each action."""

    def __init__(self, trunk: Trunk, action_space: Space, settings: MemoryModelSettings, dueling: bool) -> None:
        super().__init__(trunk, CELLS[settings.memory](trunk.size, settings.memory_size))
        self.dueling = dueling
        size, gain = settings.memory_size, CRITIC_GAIN if settings.built_in.init == "orthogonal" else None
        self.head = MLP([size, size, spaces.flatdim(action_space) + dueling], "relu", gain)

    def forward(self, features: Tensor) -> Tensor:
        # At a fixed scale, or large values would be reached by saturating the memory, which then stops learning.
        outputs = self.head(features / ((features * features).mean(1, keepdim=True) + 1e-6) ** 0.5)
        return dueling_sum(outputs) if self.dueling else outputs
