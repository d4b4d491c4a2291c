"""Wrappers that change the reward for training's sake. Evaluation and reported returns go without them."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorRewardWrapper, VectorWrapper

from engine.envs.atari import is_atari
from engine.envs.checks import as_number
from engine.envs.infos import OWN_RETURN
from engine.envs.layers import layers_of, members_of, relinked
from engine.envs.pool import Pool

REWARD_WRAPPERS = (gym.RewardWrapper, VectorRewardWrapper)
_NORMALISERS = (gym.wrappers.NormalizeReward, gym.wrappers.vector.NormalizeReward)
_CLIPPERS = (gym.wrappers.ClipReward, gym.wrappers.vector.ClipReward)


def shapers(env: Any, listed: Sequence[Any] = ()) -> list[Any]:
    """Those among the layers of `env`, innermost first. `listed` are the wrappers that a config named by class.

    Any other reward wrapper is part of the task, unless it changes an Atari score or a normalised reward.
    """
    found, all_shape = [], is_atari(env)
    for layer in layers_of(env):
        all_shape |= isinstance(layer, _NORMALISERS)
        by_place = isinstance(layer, REWARD_WRAPPERS) and (all_shape or layer in listed)
        if by_place or isinstance(layer, _NORMALISERS + _CLIPPERS):
            found.append(layer)
    return found


def without_shaping(env: Any, listed: Sequence[Any] = ()) -> Any:
    members, found = members_of(env), shapers(env, listed)
    members[:] = map(without_shaping, members)

    def bypassed(layer: Any) -> Any:
        if layer not in found:
            return layer
        return _Bypassed(layer) if isinstance(layer, gym.RewardWrapper) else layer.env

    return relinked(env, bypassed) if found else env


def with_own_return(env: Any, listed: Sequence[Any] = ()) -> Any:
    """`env`, whose episodes' last infos also hold the return before any shaping."""
    members, found = members_of(env), shapers(env, listed)
    if any(map(shapers, members)):
        members[:] = map(with_own_return, members)
        return env
    if not isinstance(env, VectorEnv):
        return _OwnReturn(env, found) if found else env
    if isinstance(env.unwrapped, Pool) and env.unwrapped.clips_rewards:
        return _OwnReturns(env, None)
    return _OwnReturns(env, found[0]) if found else env


class _Bypassed(gym.Wrapper):
    """Uses a reward wrapper only where it makes one number of several, since the task has no other return."""

    def __init__(self, wrapper: gym.RewardWrapper) -> None:
        super().__init__(wrapper.env)
        self._wrapper = wrapper

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        if as_number(reward) is None and type(self._wrapper).reward is not gym.RewardWrapper.reward:
            number = as_number(self._wrapper.reward(reward))
            reward = reward if number is None else number
        return observation, reward, *rest


class _Tally(gym.Wrapper):
    """Sums the rewards that go into a shaper. The total is None if they are not single numbers."""

    total: float | None = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if self.total is not None:
            number = as_number(result[1])
            self.total = None if number is None else self.total + number
        return result


class _OwnReturn(gym.Wrapper):
    def __init__(self, env: gym.Env, found: Sequence[gym.Wrapper]) -> None:
        super().__init__(env)
        self._tallies = [_Tally(shaper.env) for shaper in found]
        for shaper, tally in zip(found, self._tallies, strict=True):
            shaper.env = tally

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        for tally in self._tallies:
            tally.total = 0.0
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if result[2] or result[3]:
            for tally in self._tallies:
                if tally.total is not None:
                    return *result[:4], {**(result[4] or {}), OWN_RETURN: tally.total}
        return result


class _LatestRewards(VectorWrapper):
    rewards: Any = None

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.rewards = result[1].copy() if isinstance(result[1], np.ndarray) else None  # a shaper may write to them
        return result


class _OwnReturns(VectorWrapper):
    """`_OwnReturn` for a vector environment that works in arrays. With no `shaper` it sums EnvPool's own record."""

    def __init__(self, env: VectorEnv, shaper: VectorWrapper | None) -> None:
        super().__init__(env)
        self._totals, self._inner = np.zeros(env.num_envs), None
        if shaper is not None:
            shaper.env = self._inner = _LatestRewards(shaper.env)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._totals[(options or {}).get("reset_mask", slice(None))] = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        observations, shaped, terminated, truncated, info = self.env.step(actions)
        rewards = info["reward"] if self._inner is None else self._inner.rewards
        if rewards is not None and rewards.size == self.num_envs:
            self._totals += rewards.ravel()
            if (ends := np.logical_or(terminated, truncated)).any():
                own = {OWN_RETURN: self._totals.copy()}
                info = {**info, **own, "final_info": {**info.get("final_info", {}), **own}}
                self._totals[ends] = 0
        return observations, shaped, terminated, truncated, info
