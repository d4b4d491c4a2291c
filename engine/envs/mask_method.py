"""Action masks from a method `action_masks()`, as sb3-contrib has them, moved into `info`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper

from engine.envs.layers import layers_of, members_of
from engine.envs.masks import MASK, flat_mask, has_mask, mask_size
from engine.errors import ConfigError

METHOD = "action_masks"
TURN_OFF = "or set env.mask_from_method=false"


def offers_masks(env: Any) -> bool:
    if members := members_of(env):
        return offers_masks(members[0])
    if isinstance(bare := layers_of(env)[0], AsyncVectorEnv):
        return all(bare.call("has_wrapper_attr", METHOD))
    return _method_of(env) is not None


def with_method_masks(env: Any) -> Any:
    """`env` as it is, unless it has the method and its policy can use what that gives."""
    prefix = "single_" * isinstance(env, VectorEnv)
    size = mask_size(getattr(env, f"{prefix}action_space"))
    if size is None or has_mask(getattr(env, f"{prefix}observation_space")) or not offers_masks(env):
        return env
    if members := members_of(env):
        members[:] = [_MethodMask(member, size) for member in members]
        return env
    return _MethodMasks(env, size) if isinstance(env, VectorEnv) else _MethodMask(env, size)


class _MethodMask(gym.Wrapper):
    """A mask that the environment itself puts in `info` comes first."""

    def __init__(self, env: gym.Env, size: int) -> None:
        super().__init__(env)
        self._ask, self._shape, self._needed = _method_of(env), (size,), True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self._needed = MASK not in (info or {})
        return observation, self._with_mask(info)

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        return *result, info if result[2] else self._with_mask(info)  # a terminal state may have none to give

    def _with_mask(self, info: dict[str, Any] | None) -> Any:
        return {**(info or {}), MASK: _checked(flat_mask(self._ask()), self._shape)} if self._needed else info


class _MethodMasks(VectorWrapper):
    def __init__(self, env: VectorEnv, size: int) -> None:
        super().__init__(env)
        self._ask, self._shape, self._needed = _method_of(env), (env.num_envs, size), True

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        observations, info = self.env.reset(seed=seed, options=options)
        self._needed = MASK not in info
        return observations, self._with_masks(info)

    def step(self, actions: Any) -> Any:
        *result, info = self.env.step(actions)
        return *result, self._with_masks(info)

    def _with_masks(self, info: dict[str, Any]) -> dict[str, Any]:
        if not self._needed:
            return info
        bare: Any = self.env.unwrapped
        masks = self._ask() if self._ask else [flat_mask(mask) for mask in bare.call(METHOD)]
        if hasattr(masks, "is_cpu") and not masks.is_cpu:
            raise ConfigError(f"{METHOD}() gives a tensor on a device. Put the mask in a Dict observation, {TURN_OFF}.")
        return {**info, MASK: _checked(np.asarray(masks), self._shape)}


def _method_of(env: Any) -> Any:
    found = (getattr(layer, METHOD, None) for layer in reversed(layers_of(env)))
    return next(filter(callable, found), None)


def _checked(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if mask.shape != shape or (mask.dtype != bool and not np.isin(mask, (0, 1)).all()):
        raise ConfigError(f"{METHOD}() gave {mask}. Give a 0 or a 1 for each of the {shape[-1]} actions, {TURN_OFF}.")
    return mask
