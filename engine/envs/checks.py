"""One environment of a group, in this process or in a worker. No torch, so that workers start quickly."""

import inspect
import os
import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from engine.envs.carried import Moments, freeze_moments, moments_in
from engine.envs.layers import layers_of
from engine.envs.spaces import SpaceReader, leaf_spaces
from engine.errors import ConfigError
from engine.signals import end_with_parent, leave_to_parent

WHOLE_INFO = "whole"
_SECONDS_FOR_THE_REAPER = 2.0
_PLAIN_NUMBERS = (float, int, np.floating)
_FIX = "Update it to Gymnasium's interface, or wrap it with Shimmy."


def as_number(reward: Any) -> float | None:
    """A reward as a float, whether it is Python's, NumPy's or a tensor on any device. None if it is not one number."""
    if isinstance(reward, _PLAIN_NUMBERS):
        return float(reward)
    try:
        array = np.asarray(reward.tolist() if hasattr(reward, "tolist") else reward)
    except ValueError:  # its parts differ in length
        return None
    return float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else None


class CheckedEnv(gym.Wrapper):
    """Names an environment's departures from Gymnasium's interface, and gives its reward as a float."""

    def __init__(self, env: gym.Env, has_own_process: bool = False) -> None:
        super().__init__(env)
        self.has_own_process = has_own_process  # and so the global generators to itself

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if self.has_own_process and seed is not None:
            seed_globals(seed)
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
            reward = float(reward) if isinstance(reward, _PLAIN_NUMBERS) else self._one_number(reward)
        return observation, reward, bool(terminated), bool(truncated), info or {}

    @property
    def moments(self) -> list[Moments]:
        """Of its wrappers that normalise. A property, since that is how a vector environment reaches its members."""
        return moments_in(layers_of(self.env))

    @moments.setter
    def moments(self, moments: list[Moments]) -> None:
        freeze_moments(layers_of(self.env), moments)

    def _one_number(self, reward: Any) -> float:
        if (number := as_number(reward)) is not None:
            return number
        if shape := (len(reward),) if isinstance(reward, list | tuple) else tuple(getattr(reward, "shape", ())):
            raise ConfigError(f"{self.env}'s reward should be one number, and has shape {shape}.")
        raise ConfigError(f"{self.env}'s reward should be a number, and is {reward!r}.")


class CheckedObservations(gym.Wrapper):
    """For a member of a vector environment, which would cast an observation to its space before Treadle saw it."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._check: Callable[[Any], Any] = lambda observation: None
        self._may_lose_values = False
        with suppress(ConfigError):  # a vector wrapper may yet make the space one that Treadle can hold
            self._check = SpaceReader(env.observation_space).one
            self._may_lose_values = any(leaf.dtype.kind != "f" for _, leaf in leaf_spaces(env.observation_space))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        self._check(result[0])
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if self._may_lose_values:
            self._check(result[0])
        return result


class _PackedInfo(gym.Wrapper):
    """Keeps an info whole. Gymnasium would merge the workers', casting each value to the type of the first's."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed)
        return observation, {WHOLE_INFO: [info]}

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        return *result, {WHOLE_INFO: [info]}


def build_in_worker(factory: Callable[[], Any], kind: type[CheckedEnv], seed: int, parent: int) -> gym.Env:
    in_worker = os.getpid() != parent  # the parent builds one too, to learn the spaces
    if in_worker:
        leave_to_parent()
        end_with_parent(_SECONDS_FOR_THE_REAPER)  # which starts only once all the environments are built
        seed_globals(seed)
    return _PackedInfo(CheckedObservations(kind(factory(), in_worker)))


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
