"""What a user writes: a batch of environments as pure torch functions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from gymnasium import Space

if TYPE_CHECKING:  # an environment's subprocess imports this module, and torch would take it seconds
    from torch import Tensor


class TensorEnv(ABC):
    """A state is a tensor, or a dict of them, with a row for each copy. All that changes must be in it.

    Treadle does the time limit and the resets, and keeps each episode's true last observation. It seeds and saves
    plain draws such as `torch.rand`, and tensors that are made here with no `device` are on the run's.
    """

    observation_space: Space  # of one copy
    action_space: Space
    max_episode_steps: int | None = None

    @abstractmethod
    def reset(self, n: int) -> Any:
        """The first states of `n` episodes."""

    @abstractmethod
    def step(self, state: Any, action: Any) -> tuple[Any, Tensor, Tensor]:
        """The next state, the [n] rewards, and whether each copy has terminated."""

    def observe(self, state: Any) -> Any:
        """A row of `observation_space` for each copy."""
        return state

    def is_success(self, state: Any) -> Tensor | None:
        """Whether an episode that ends in this state has succeeded, if the task has such a thing."""
        return None
