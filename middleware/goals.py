"""What HER asks of a goal environment: the reward, and the termination, under another goal."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces

from engine.envs.make import Envs
from engine.errors import ConfigError
from engine.notices import log

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class GoalJudge:
    """Calls the environment's `compute_reward` and `compute_terminated` on batches of goals, with empty infos."""

    def __init__(self, envs: Envs, terminal_reward: float | None) -> None:
        space = envs.own_observation_space
        if not (isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()):
            raise ConfigError(
                f"HER needs a Dict observation with '{ACHIEVED}' and '{DESIRED}', but this one is {space}. "
                "Use a goal environment, or set her=null."
            )
        reward, self._terminated = envs.attribute("compute_reward"), envs.attribute("compute_terminated")
        if reward is None:
            raise ConfigError(f"HER needs the environment to have compute_reward({ACHIEVED}, {DESIRED}, info). Add it.")
        self._reward, self._terminal_reward = reward, terminal_reward
        self._checks_left = 100
        _check_batched("compute_reward", reward, space[DESIRED])
        if terminal_reward is None and self._terminated is not None:
            _check_batched("compute_terminated", self._terminated, space[DESIRED])

    def reward(self, achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
        return _call(self._reward, achieved, goal)

    def check_rewards(self, achieved: np.ndarray, original: np.ndarray, paid: np.ndarray) -> None:
        """Warn if early batches show that `compute_reward` is not what the environment paid."""
        if not self._checks_left:
            return
        self._checks_left -= 1
        if not np.allclose(self.reward(achieved, original), paid, rtol=1e-4, atol=1e-5):
            self._checks_left = 0
            log.warning(
                "The environment's rewards differ from its compute_reward, so HER is mixing two kinds of reward. "
                "Make the change in compute_reward or in a reward model, and not in a wrapper."
            )

    def terminated(self, achieved: np.ndarray, goal: np.ndarray, original: np.ndarray, was: np.ndarray) -> np.ndarray:
        """Termination under `goal`. An ending that the `original` goal does not explain, such as a fall, stays."""
        reached = self._ends(achieved, goal)
        if not was.any():
            return reached
        if self._terminated is None and self._terminal_reward is None:
            raise ConfigError(
                "An episode terminated, and HER cannot tell whether reaching the goal ended it. Give the environment "
                f"compute_terminated({ACHIEVED}, {DESIRED}, info), or set her.terminal_reward to the reward of success."
            )
        return reached | (was & ~self._ends(achieved, original))

    def _ends(self, achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
        if self._terminal_reward is not None:
            return self.reward(achieved, goal) >= self._terminal_reward
        if self._terminated is None:
            return np.zeros(len(goal), bool)
        return _call(self._terminated, achieved, goal).astype(bool, copy=False)


def _call(function: Callable[..., Any], achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
    result = np.asarray(function(achieved, goal, [{}] * len(goal)))
    return result if result.ndim else np.full(len(goal), result)


def _check_batched(name: str, function: Callable[..., Any], space: spaces.Space) -> None:
    """A function written for one goal may accept a batch and return nonsense, so compare the two uses."""
    space = deepcopy(space)
    space.seed(0)
    achieved = np.array([space.sample() for _ in range(7)])
    goal = np.concatenate([achieved[:3], achieved[:2:-1]])
    try:
        singly = np.ravel([_call(function, achieved[[row]], goal[[row]]) for row in range(len(goal))])
        together = _call(function, achieved, goal)
        problem = None if together.shape == singly.shape and np.allclose(together, singly) else "its results differ"
    except (ValueError, TypeError, LookupError) as error:
        problem = f"it raises {error!r}"
    if problem:
        raise ConfigError(
            f"HER calls the environment's {name} with a batch of goals and empty infos, but then {problem}. "
            "Make it return one value per row, for example by reducing over axis=-1."
        )
