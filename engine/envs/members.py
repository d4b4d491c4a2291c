"""One environment of a group, in this process or in a worker. No torch, so that workers start quickly."""

import inspect
import os
import random
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from engine.errors import ConfigError
from engine.signals import leave_to_parent

WHOLE_INFO = "whole"
_FIX = "Update it to Gymnasium's interface, or wrap it with Shimmy."


class Member(gym.Wrapper):
    """Names an environment's departures from Gymnasium's interface, and gives its reward as a float."""

    def __init__(self, env: gym.Env, has_own_process: bool = False) -> None:
        super().__init__(env)
        self.has_own_process = has_own_process  # and so the global generators to itself

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if self.has_own_process and seed is not None:
            _seed_globals(seed)
        try:
            result = self.env.reset(seed=seed)
        except TypeError:
            parameters = inspect.signature(self.env.unwrapped.reset).parameters.values()
            if any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters):
                raise
            raise ConfigError(f"{self.env}'s reset does not take `seed`. {_FIX}") from None
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None)):
            raise ConfigError(f"{self.env}'s reset should return (observation, info). {_FIX}")
        return result[0], result[1] or {}

    def step(self, action: Any) -> Any:
        result: tuple[Any, ...] = self.env.step(action)
        if len(result) != 5:
            raise ConfigError(
                f"{self.env}'s step should return (observation, reward, terminated, truncated, info). {_FIX}"
            )
        observation, reward, terminated, truncated, info = result
        if type(reward) is not float:
            if np.asarray(reward).dtype.kind not in "biuf":
                raise ConfigError(f"{self.env}'s reward should be a number, and is {reward!r}.")
            if np.size(reward) != 1:
                raise ConfigError(f"{self.env}'s reward should be one number, and has shape {np.shape(reward)}.")
            reward = float(np.asarray(reward).item())
        return observation, reward, bool(terminated), bool(truncated), info or {}


class _PackedInfo(gym.Wrapper):
    """Keeps an info whole. Gymnasium would merge the workers', casting each value to the type of the first's."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed)
        return observation, {WHOLE_INFO: [info]}

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        return *result, {WHOLE_INFO: [info]}


def build_in_worker(factory: Callable[[], Any], kind: type[Member], seed: int, parent: int) -> gym.Env:
    in_worker = os.getpid() != parent  # the parent builds one too, to learn the spaces
    if in_worker:
        leave_to_parent()
        _seed_globals(seed)
    return _PackedInfo(kind(factory(), in_worker))


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
