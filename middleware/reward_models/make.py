"""From `reward_model.type` to a reward model."""

import inspect
from collections.abc import Mapping
from functools import partial, update_wrapper
from typing import Any

from engine import imports
from engine.envs.make import Envs
from engine.errors import ConfigError
from middleware.reward_models.rnd import RndRewardModel
from middleware.settings import OwnRewardModelSettings, RndSettings, reward_model_settings


def make_reward_model(cfg: Mapping[str, Any], envs: Envs) -> Any:
    """The model that `reward_model.type` names, or None for `none`.

    Your own function or class gets `reward_model.kwargs`. A class also gets whichever of `cfg`, `observation_space`
    and `action_space` it names.
    """
    settings = reward_model_settings(cfg)
    if isinstance(settings, RndSettings):
        return RndRewardModel(cfg, envs.observation_space)
    if not isinstance(settings, OwnRewardModelSettings):
        return None
    found = imports.resolve(str(settings.type), "reward_model.type")
    if inspect.isclass(found):
        offered = {"cfg": cfg, "observation_space": envs.observation_space, "action_space": envs.action_space}
        named = {name: value for name, value in offered.items() if name in inspect.signature(found).parameters}
        _check_call(found, (), {**named, **settings.kwargs})
        return found(**named, **settings.kwargs)
    if inspect.isfunction(found):
        _check_call(found, ("batch",), settings.kwargs)
        return update_wrapper(partial(found, **settings.kwargs), found)
    if settings.kwargs:
        raise ConfigError(f"reward_model.kwargs cannot reach {settings.type}, which is already built. Unset them.")
    return found


def _check_call(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise ConfigError(
            f"Cannot call the reward model {function.__name__}: {error}. Check reward_model.kwargs."
        ) from None
