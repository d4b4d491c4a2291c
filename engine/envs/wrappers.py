"""The wrappers that `env.wrappers` lists, as training and as evaluation have them."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from engine.config import imports
from engine.config.env_settings import EvalEnvSettings, WrapperSettings
from engine.envs.arguments import call_with_arrays
from engine.envs.atari import built_for_scores, with_whole_games
from engine.envs.given_vectors import with_dict_infos
from engine.envs.pool import Pool, RepeatAction
from engine.envs.shaping import with_own_return, without_shaping
from engine.envs.sources import EnvFactory
from engine.errors import ConfigError, did_you_mean


class _Listed(NamedTuple):
    key: str
    wrapper: Any  # a callable, or the name of one of Gymnasium's
    kwargs: dict[str, Any]


def for_training(factory: EnvFactory, wrappers: Sequence[WrapperSettings]) -> EnvFactory:
    """A function that builds what `factory` does, inside these wrappers. The first is the innermost."""
    return partial(_training_env, factory, _listed(wrappers, "env.wrappers"))


def for_evaluation(factory: EnvFactory, wrappers: Sequence[WrapperSettings], own: EvalEnvSettings) -> EnvFactory:
    """The same without what serves only training. What `own` asks for is obeyed as it is."""
    inherited = _listed(wrappers if own.wrappers is None else [], "env.wrappers")
    chosen = _listed(own.wrappers or [], "eval.env.wrappers")
    return partial(_evaluation_env, factory, inherited, chosen, set(own.kwargs))


def _listed(wrappers: Sequence[WrapperSettings], group: str) -> list[_Listed]:
    listed = []
    for index, settings in enumerate(wrappers):
        key, wrapper = f"{group}.{index}", settings.type
        if isinstance(wrapper, str) and ":" in wrapper:
            wrapper = imports.resolve(wrapper, key)  # here, since a subprocess may not know the name
        listed.append(_Listed(key, wrapper, settings.kwargs))
    return listed


def _training_env(factory: EnvFactory, wrappers: Sequence[_Listed]) -> Any:
    return with_own_return(*_wrapped(factory(), wrappers))


def _evaluation_env(
    factory: EnvFactory, inherited: Sequence[_Listed], chosen: Sequence[_Listed], chosen_kwargs: Collection[str]
) -> Any:
    env = without_shaping(*_wrapped(built_for_scores(factory, chosen_kwargs), inherited))
    return _wrapped(env if "terminal_on_life_loss" in chosen_kwargs else with_whole_games(env), chosen)[0]


def _wrapped(env: Any, wrappers: Sequence[_Listed]) -> tuple[Any, list[Any]]:
    """`env` inside them, and those of its new layers that were named by their class."""
    by_class = []
    for key, wrapper, kwargs in wrappers:
        function = _from_gymnasium(wrapper, env, key) if isinstance(wrapper, str) else wrapper
        env = _wrap(env, function, kwargs, key)
        by_class += [env] * isinstance(function, type)
    return with_dict_infos(env), by_class


def _wrap(env: Any, function: Any, kwargs: dict[str, Any], key: str) -> Any:
    name = getattr(function, "__name__", function)
    if getattr(function, "__module__", "").startswith("gymnasium."):
        kwargs = {name: _as_gymnasium_wants(name, value) for name, value in kwargs.items()}
    try:
        wrapped = call_with_arrays(function, env, **kwargs)
    except Exception as error:
        raise ConfigError(f"{key}: {name} cannot wrap {env}: {error!r}. Check its kwargs and its place.") from error
    if not isinstance(wrapped, gym.Env | VectorEnv):
        raise ConfigError(f"{key}: {name} gave {wrapped!r}. Have it return the wrapped environment.")
    return wrapped


def _as_gymnasium_wants(name: str, value: Any) -> Any:
    """YAML has only lists."""
    if not isinstance(value, list):
        return value
    return np.array(value, np.float32) if name.startswith(("min_", "max_")) else tuple(value)


def _from_gymnasium(name: str, env: Any, key: str) -> Any:
    if name == RepeatAction.__name__ and isinstance(env.unwrapped, Pool):  # Gymnasium has no vector version
        return RepeatAction
    module = gym.wrappers.vector if isinstance(env, VectorEnv) else gym.wrappers
    if name not in module.__all__:
        raise ConfigError(
            f"{key}: {module.__name__} has no '{name}'.{did_you_mean(name, module.__all__)} "
            "Name a wrapper of your own as module:Name."
        )
    return getattr(module, name)
