"""The absorbing state that follows a termination (Kostrikov 2019).

A learner values what follows a termination at 0. Under a reward that is always positive that pays for never ending,
whatever the expert did. So the state earns a discriminator's -log(1 - D) at each step, as any other does.

That is taken off every reward, which changes no policy's rank, and makes the learner's 0 the state's true value.
To pay its discounted sum at the last step would be the same in theory, but would multiply the discriminator's noise
by 1 / (1 - gamma).
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engine.data.transfers import to_device

_REMEMBERED = 20  # the counts span as many rows as hold this many of the expert's terminations


class AbsorbingState:
    """It is one state, entered once by each termination, so its best discriminator is a ratio of counts.

    The policy's count stays on the `device`, where nothing waits for it.
    """

    def __init__(self, device: torch.device) -> None:
        self.expert_rate = 0.0  # terminations for each row of the demonstrations
        self._by_expert = 0.0  # in as many rows as the policy's count
        self._counts = torch.zeros(2, device=device)  # the expert's and the policy's, where compiled code reads them

    def count(self, terminated: Tensor) -> None:
        """Learn from the flags of some of the policy's rows."""
        by_expert = self.expert_rate * len(terminated)
        kept = math.exp(-by_expert / _REMEMBERED)
        self._by_expert = kept * self._by_expert + by_expert
        self._counts[0].fill_(self._by_expert)
        self._counts[1].mul_(kept).add_(terminated.sum())

    @property
    def reward(self) -> Tensor:
        """One more visit for each keeps D below 1, and starts it at a half."""
        return ((self._counts[0] + 1) / (self._counts[1] + 1)).log1p()

    def state_dict(self) -> dict[str, Any]:
        return {"expert_rate": self.expert_rate, "by_expert": self._by_expert, "by_policy": self._counts[1].clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.expert_rate, self._by_expert = state["expert_rate"], state["by_expert"]
        self._counts[0].fill_(self._by_expert)
        self._counts[1].copy_(to_device(state["by_policy"], self._counts.device))
