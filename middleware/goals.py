"""What HER asks of a goal environment: the reward, and the termination, under another goal."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from gymnasium import spaces

from engine.data.transfers import to_device, to_host
from engine.envs.make import Envs
from engine.errors import ConfigError
from engine.notices import log

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"

Values = np.ndarray | torch.Tensor


class Goals(NamedTuple):
    """For each step: the goal that it reached, the one that it had, and the one that it is given."""

    achieved: Values
    original: Values
    new: Values


class GoalJudge:
    """Calls the environment's `compute_reward` and `compute_terminated` on batches of goals, with empty infos.

    They get arrays, or tensors on its `device` if the environment has one.
    """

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
        self.device: torch.device | None = getattr(envs, "device", None)
        self._check_batched("compute_reward", reward, space[DESIRED])
        if terminal_reward is None and self._terminated is not None:
            self._check_batched("compute_terminated", self._terminated, space[DESIRED])

    def judge(self, goals: Goals, paid: np.ndarray, was: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Reward and termination under the new goal. An ending that the original does not explain, a fall, stays."""
        ended = was.any()
        if ended and self._terminated is None and self._terminal_reward is None:
            raise ConfigError(
                "An episode terminated, and HER cannot tell whether reaching the goal ended it. Give the environment "
                f"compute_terminated({ACHIEVED}, {DESIRED}, info), or set her.terminal_reward to the reward of success."
            )
        achieved, original, new = goals if self.device is None else to_device(goals._asdict(), self.device).values()
        reward = _call(self._reward, achieved, new)
        found: Any = {"reward": reward, "reached": self._ends(achieved, new, reward)}
        if self._checks_left:
            found["due"] = _call(self._reward, achieved, original)
        if ended:
            found["explained"] = self._ends(achieved, original, found.get("due"))
        found = found if self.device is None else to_host(found)
        if self._checks_left:
            self._check_rewards(found["due"], paid)
        return found["reward"], found["reached"] | (was & ~found["explained"]) if ended else found["reached"]

    def _ends(self, achieved: Values, goal: Values, reward: Values | None) -> Values:
        if self._terminal_reward is not None:
            return (_call(self._reward, achieved, goal) if reward is None else reward) >= self._terminal_reward
        if self._terminated is None:
            return np.zeros(len(goal), bool)
        ends = _call(self._terminated, achieved, goal)
        return ends.astype(bool, copy=False) if isinstance(ends, np.ndarray) else ends.bool()

    def _check_rewards(self, due: np.ndarray, paid: np.ndarray) -> None:
        """Warn if early batches show that `compute_reward` is not what the environment paid."""
        self._checks_left -= 1
        if not np.allclose(due, paid, rtol=1e-4, atol=1e-5):
            self._checks_left = 0
            log.warning(
                "The environment's rewards differ from its compute_reward, so HER is mixing two kinds of reward. "
                "Make the change in compute_reward or in a reward model, and not in a wrapper or from `info`."
            )

    def _check_batched(self, name: str, function: Callable[..., Any], space: spaces.Space) -> None:
        """A function written for one goal may accept a batch and return nonsense, so compare the two uses."""

        def results(*pair: np.ndarray) -> np.ndarray:
            given = pair if self.device is None else [to_device(each, self.device) for each in pair]
            return to_host(_call(function, *given))

        space = deepcopy(space)
        space.seed(0)
        achieved = np.array([space.sample() for _ in range(7)])
        goal = np.concatenate([achieved[:3], achieved[:2:-1]])
        try:
            singly = np.ravel([results(achieved[[row]], goal[[row]]) for row in range(len(goal))])
            together = results(achieved, goal)
            problem = None if together.shape == singly.shape and np.allclose(together, singly) else "its results differ"
        except _ReadsInfoError as error:
            raise ConfigError(
                f"The environment's {name} reads info[{error}], but replay keeps no info, so HER cannot call it. "
                f"Make that value a part of '{ACHIEVED}', or add what depends on it with a reward model."
            ) from None
        except (ValueError, TypeError, LookupError, RuntimeError, AttributeError) as error:
            problem = f"it raises {error!r}"
        if problem:
            raise ConfigError(
                f"HER calls the environment's {name} with a batch of goals and empty infos, but then {problem}. "
                "Make it return one value per row, for example by reducing over axis=-1."
            )


class _ReadsInfoError(KeyError):
    pass


class _NoInfo(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise _ReadsInfoError(key)


class _Infos(list[Any]):
    """One empty info for each row. A function that takes it for a single info finds that empty too."""

    def get(self, key: str, default: Any = None) -> Any:
        return default

    def __getitem__(self, key: Any) -> Any:
        return _NoInfo()[key] if isinstance(key, str) else super().__getitem__(key)


def _call(function: Callable[..., Any], achieved: Values, goal: Values) -> Values:
    result = function(achieved, goal, _Infos([_NoInfo()] * len(goal)))
    if not isinstance(goal, np.ndarray) and isinstance(result, torch.Tensor):
        return result if result.ndim else result.expand(len(goal))
    result = np.asarray(result)
    return result if result.ndim else np.full(len(goal), result)
