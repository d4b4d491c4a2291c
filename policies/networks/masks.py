"""Action masks: the part of a Dict observation that says which actions are allowed."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from torch import Tensor

from engine.envs.masks import MASK
from engine.errors import ConfigError, TreadleError
from policies.networks.joint import factors_of


def mask_of(obs: Any) -> Tensor:
    """[B, actions], true where an action is allowed."""
    return obs[MASK].reshape(obs[MASK].shape[0], -1).bool()


class MaskCheck:
    """Refuses spaces in which a mask makes no sense, and then, when called, observations that leave no action."""

    def __init__(self, observation_space: Any, action_space: Space) -> None:
        factors, space = factors_of(action_space), observation_space[MASK]
        if not all(factor.is_choice for factor in factors):
            raise ConfigError(
                f"The observations have an {MASK}, but the actions are {action_space}, and a Box cannot be masked. "
                "Give that key another name."
            )
        sizes = [int(factor.space.n) for factor in factors for _ in range(factor.copies)]
        self._sizes = sizes
        self._starts, self._size = np.cumsum([0, *sizes[:-1]]), sum(sizes)
        if not isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete) or (
            math.prod(space.shape) != self._size
        ):
            raise ConfigError(
                f"{MASK} is {space}, but {action_space} needs {self._size} entries, one for each value of each "
                f"choice. Make it MultiBinary({self._size})."
            )

    def on_device(self, obs: Any) -> list[Tensor]:
        """For each choice, whether every one of [T, envs] observations allows it a value."""
        return [part.any(2).all() for part in obs[MASK].flatten(2).bool().split(self._sizes, 2)]

    def __call__(self, obs: Any) -> None:
        mask = obs[MASK].reshape(obs[MASK].shape[0], -1)
        if mask.shape[1] != self._size:
            raise TreadleError(f"An {MASK} has {mask.shape[1]} entries, but its space has {self._size}. Correct it.")
        possible = np.logical_or.reduceat(mask != 0, self._starts, axis=1)
        if not possible.all():
            row, choice = np.argwhere(~possible)[0]
            which = "action" if len(self._starts) == 1 else f"value for choice {choice}"
            raise TreadleError(
                f"The {MASK} of environment {row} allows no {which}, so the policy cannot act. "
                "Allow at least one, or end the episode."
            )
