"""A recurrent model of the other agents' next actions."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from policies.networks.layers import make_head
from policies.networks.recurrent import LSTM
from policies.networks.settings import Init
from policies.networks.shared_trunk import Trunk


class OtherAgentsModel(nn.Module):
    """It is unrolled as a recurrent policy is. A step's inputs are `obs`, `own` and `others`.

    Actions count from 0. `others` is [B, agents], with -1 for one that is not seen.
    """

    def __init__(self, trunk: Trunk, own: int, others: Sequence[int], size: int, init: Init) -> None:
        super().__init__()
        self.counts, self.own_count = list(others), own
        self.trunk = trunk
        self.memory = LSTM(self.trunk.size, size)
        # Embeddings: each action moves the gates as much as a whole observation can.
        self.own_action = nn.Parameter(torch.randn(own, 4 * size))
        self.other_actions = nn.Parameter(torch.randn(sum(others), 4 * size) / len(others) ** 0.5)
        # A small head would learn so slowly that the policy settled before it saw any influence.
        self.head = make_head(size, sum(others), 1, init)

    def initial_state(self) -> dict[str, Tensor]:
        return self.memory.initial_state()

    def encode(self, inputs: Any) -> Tensor:
        return self._without_own_action(inputs) + _one_hot(inputs["own"], self.own_count) @ self.own_action

    def remember(self, encoded: Tensor, state: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        return self.memory(encoded, state)

    def forward(self, features: Tensor) -> list[Tensor]:
        """For each other agent, the log-probabilities of its next action."""
        return [logits.log_softmax(-1) for logits in self.head(features).split(self.counts, -1)]

    def counterfactuals(self, inputs: Any, state: Mapping[str, Tensor]) -> list[Tensor]:
        """The same as [B, own actions, its actions], had each of one's own been taken from this state."""
        encoded = (self._without_own_action(inputs).unsqueeze(1) + self.own_action).flatten(0, 1)
        repeated = {name: part.repeat_interleave(self.own_count, 0) for name, part in state.items()}
        return self(self.memory(encoded, repeated)[0].unflatten(0, (-1, self.own_count)))

    def _without_own_action(self, inputs: Any) -> Tensor:
        seen = torch.cat([_one_hot(*each) for each in zip(inputs["others"].unbind(1), self.counts, strict=True)], 1)
        return self.memory.from_input(self.trunk(inputs["obs"])) + seen @ self.other_actions


def _one_hot(index: Tensor, count: int) -> Tensor:
    return (index.unsqueeze(1) == torch.arange(count, device=index.device)).float()
