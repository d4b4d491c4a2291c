"""Action masks that an environment gives in `info`, moved into its observations."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from engine.data.columns import Columns
from engine.envs.checks import CheckedEnv
from engine.envs.restore import global_draws_undone
from engine.errors import ConfigError

MASK = "action_mask"
_TURN_OFF = "or set env.mask_from_info=false"
UNUSED_MASK = (
    f"info['{MASK}'] is not used: that needs Discrete or MultiDiscrete actions, and a mask in reset's info too. "
    f"Put it in a Dict observation, {_TURN_OFF}."
)


def has_mask(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and MASK in space.spaces


def gives_mask(env: gym.Env | VectorEnv) -> bool:
    """Whether a reset's info has a mask. The real first reset has a seed, which undoes this one's draws."""
    with global_draws_undone():
        return MASK in (env if isinstance(env, VectorEnv) else CheckedEnv(env)).reset(seed=0)[1]


def mask_size(action_space: spaces.Space) -> int | None:
    """The entries of a mask in `info`, one for each value of each choice. None if these actions cannot take one."""
    if isinstance(action_space, spaces.MultiDiscrete):
        return int(action_space.nvec.sum())
    return int(action_space.n) if isinstance(action_space, spaces.Discrete) else None


def flat_mask(mask: Any) -> np.ndarray:
    """Gymnasium's own masks for a MultiDiscrete have a part for each choice."""
    return np.hstack(mask) if isinstance(mask, tuple) else np.asarray(mask)


def checked_mask(given: Any, actions: int, owner: str = "") -> np.ndarray:
    mask = flat_mask(given)
    if mask.shape != (actions,) or not {0, 1}.issuperset(mask.tolist()):
        raise ConfigError(
            f"{owner}info['{MASK}'] is {mask}. Give a 0 or a 1 for each of the {actions} actions, {_TURN_OFF}."
        )
    return mask


def masked_space(space: spaces.Space, actions: int) -> spaces.Dict:
    return spaces.Dict(dict(with_mask(space, spaces.MultiBinary(actions), isinstance(space, spaces.Dict))))


def with_mask(obs: Any, mask: Any, is_dict: bool) -> Columns:
    """A Dict observation gains a key. Any other goes under `observation`."""
    return Columns({**obs, MASK: mask} if is_dict else {"observation": obs, MASK: mask})


class InfoMasks:
    """Each environment's latest mask, from the infos that a backend shows it."""

    def __init__(self, count: int, actions: int) -> None:
        self.after_step = np.ones((count, actions), np.int8)  # at an episode's end, its last
        self.to_act_on = self.after_step.copy()

    def on_reset(self, index: int, info: Mapping[str, Any]) -> None:
        self.to_act_on[index] = self._read(info)

    def on_step(self, index: int, info: Mapping[str, Any], ended: bool) -> None:
        self.after_step[index] = self.to_act_on[index] = 1 if ended and info.get(MASK) is None else self._read(info)
        if ended:  # next-step autoreset asks for an action here, and ignores it
            self.to_act_on[index] = 1

    def _read(self, info: Mapping[str, Any]) -> np.ndarray:
        if info.get(MASK) is None:
            raise ConfigError(f"The environment gives info['{MASK}'] only at times. Give it always, {_TURN_OFF}.")
        return checked_mask(info[MASK], self.to_act_on.shape[1])
