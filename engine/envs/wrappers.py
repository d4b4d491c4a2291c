"""The wrappers that `env.wrappers` lists."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from engine import imports
from engine.config.env_settings import WrapperSettings
from engine.envs.sources import EnvFactory
from engine.errors import ConfigError, did_you_mean


def with_wrappers(factory: EnvFactory, wrappers: Sequence[WrapperSettings], evaluation: bool) -> EnvFactory:
    """A function that builds what `factory` does, inside these wrappers. The first is the innermost."""
    for index, settings in enumerate(wrappers):
        key, wrapper = f"env.wrappers.{index}", settings.type
        if isinstance(wrapper, str) and ":" in wrapper:
            wrapper = imports.resolve(wrapper, key)  # here, since a subprocess may not know the name
        factory = partial(_wrap, factory, wrapper, settings.kwargs, key, evaluation)
    return factory


def _wrap(factory: EnvFactory, wrapper: Any, kwargs: dict[str, Any], key: str, evaluation: bool) -> Any:
    env = factory()
    name = getattr(wrapper, "__name__", wrapper)
    function = _from_gymnasium(wrapper, env, key) if isinstance(wrapper, str) else wrapper
    if evaluation and isinstance(function, type) and issubclass(function, _reward_wrappers()):
        return env  # evaluation reports the true return
    if getattr(function, "__module__", "").startswith("gymnasium."):
        kwargs = {name: _as_gymnasium_wants(name, value) for name, value in kwargs.items()}
    try:
        wrapped = function(env, **kwargs)
    except (TypeError, ValueError, AssertionError, ImportError, gym.error.Error) as error:
        raise ConfigError(f"{key}: {name} cannot wrap {env}: {error!r}. Check its kwargs and its place.") from error
    if not isinstance(wrapped, gym.Env | VectorEnv):
        raise ConfigError(f"{key}: {name} gave {wrapped!r}. Have it return the wrapped environment.")
    return wrapped


def _reward_wrappers() -> tuple[type, ...]:
    scalers = gym.wrappers.NormalizeReward, gym.wrappers.vector.NormalizeReward
    return gym.RewardWrapper, gym.vector.VectorRewardWrapper, *scalers


def _as_gymnasium_wants(name: str, value: Any) -> Any:
    """YAML has only lists."""
    if not isinstance(value, list):
        return value
    return np.array(value, np.float32) if name.startswith(("min_", "max_")) else tuple(value)


def _from_gymnasium(name: str, env: Any, key: str) -> Any:
    module = gym.wrappers.vector if isinstance(env, VectorEnv) else gym.wrappers
    if name not in module.__all__:
        raise ConfigError(
            f"{key}: {module.__name__} has no '{name}'.{did_you_mean(name, module.__all__)} "
            "Name a wrapper of your own as module:Name."
        )
    return getattr(module, name)
