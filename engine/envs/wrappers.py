"""The wrappers that `env.wrappers` lists."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from engine import imports
from engine.config.env_settings import WrapperSettings
from engine.envs.sources import EnvFactory
from engine.errors import ConfigError, did_you_mean


def with_wrappers(factory: EnvFactory, wrappers: Sequence[WrapperSettings]) -> EnvFactory:
    """A function that builds what `factory` does, inside these wrappers. The first is the innermost."""
    for index, settings in enumerate(wrappers):
        key, wrapper = f"env.wrappers.{index}", settings.type
        if isinstance(wrapper, str) and ":" in wrapper:
            wrapper = imports.resolve(wrapper, key)  # here, since a subprocess may not know the name
        factory = partial(_wrap, factory, wrapper, settings.kwargs, key)
    return factory


def _wrap(factory: EnvFactory, wrapper: Any, kwargs: dict[str, Any], key: str) -> Any:
    env = factory()
    name = getattr(wrapper, "__name__", wrapper)
    function = _from_gymnasium(wrapper, env, key) if isinstance(wrapper, str) else wrapper
    try:
        wrapped = function(env, **kwargs)
    except (TypeError, ValueError, AssertionError, ImportError, gym.error.Error) as error:
        raise ConfigError(f"{key}: {name} cannot wrap {env}: {error!r}. Check its kwargs and its place.") from error
    if not isinstance(wrapped, gym.Env | VectorEnv):
        raise ConfigError(f"{key}: {name} gave {wrapped!r}. Have it return the wrapped environment.")
    return wrapped


def _from_gymnasium(name: str, env: Any, key: str) -> Any:
    module = gym.wrappers.vector if isinstance(env, VectorEnv) else gym.wrappers
    if name not in module.__all__:
        raise ConfigError(
            f"{key}: {module.__name__} has no '{name}'.{did_you_mean(name, module.__all__)} "
            "Name a wrapper of your own as module:Name."
        )
    return getattr(module, name)
