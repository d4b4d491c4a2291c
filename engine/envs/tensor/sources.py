"""From `env.id` to copies of a tensor environment."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from engine.config import imports
from engine.envs.tensor import classic
from engine.envs.tensor.bit_flip import BitFlip
from engine.envs.tensor.contract import TensorEnv
from engine.envs.tensor.copies import TensorCopies, making_tensors_on
from engine.errors import ConfigError, did_you_mean

BUNDLED: dict[str, Callable[..., TensorEnv]] = {
    "CartPole-v1": classic.CartPole,
    "Pendulum-v1": classic.Pendulum,
    "Acrobot-v1": classic.Acrobot,
    "MountainCar-v0": classic.MountainCar,
    "MountainCarContinuous-v0": classic.MountainCarContinuous,
    "treadle.envs:BitFlip": BitFlip,
}
_LIMIT = "max_episode_steps"


def tensor_copies(source: Any, kwargs: Mapping[str, Any], count: int, device: torch.device) -> TensorCopies:
    """`source` is a bundled id, `module:Name` or a callable. As for Gymnasium, `kwargs` may set the time limit."""
    name, make = source if isinstance(source, str) else getattr(source, "__name__", repr(source)), _maker(source)
    sets_limit = _LIMIT in kwargs and _LIMIT not in inspect.signature(make).parameters
    try:
        with making_tensors_on(device):
            env = make(**{key: value for key, value in kwargs.items() if not (sets_limit and key == _LIMIT)})
    except TypeError as error:
        raise ConfigError(f"env.id: cannot build '{name}': {error}. Check env.kwargs.") from error
    if not isinstance(env, TensorEnv):
        raise ConfigError(f"env.id: '{name}' gave {env!r}, which is not an engine.TensorEnv. Unset env.type.")
    if sets_limit:
        env.max_episode_steps = kwargs[_LIMIT]
    return TensorCopies(env, count, device)


def has_tensor_version(name: object, kwargs: Mapping[str, Any]) -> bool:
    """Whether a bundled environment has this id, and takes these arguments."""
    make = BUNDLED.get(name) if isinstance(name, str) else None
    return make is not None and kwargs.keys() <= {_LIMIT, *inspect.signature(make).parameters}


def _maker(source: Any) -> Callable[..., Any]:
    if isinstance(source, str) and source in BUNDLED:
        return BUNDLED[source]
    if isinstance(source, str) and ":" not in source:
        raise ConfigError(
            f"env.id: there is no tensor version of '{source}'.{did_you_mean(source, BUNDLED)} With env.type=tensor, "
            f"give {', '.join(BUNDLED)}, or your own engine.TensorEnv as module:Name."
        )
    make = imports.resolve(source, "env.id") if isinstance(source, str) else source
    if not callable(make):
        raise ConfigError(f"env.id: give a class of engine.TensorEnv, or a function that makes one, and not {make!r}.")
    return make
