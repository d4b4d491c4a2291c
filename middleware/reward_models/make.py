"""From `reward_model.type` to a reward model."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any

from engine.config import imports
from engine.devices import choose_device
from engine.errors import ConfigError
from engine.runner.roles import Role
from engine.runner.task import task
from middleware.reward_models.combined import Combined
from middleware.reward_models.frozen import FrozenReward
from middleware.reward_models.gail import GailRewardModel
from middleware.reward_models.guided_cost import GuidedCostRewardModel
from middleware.reward_models.icm import IcmRewardModel
from middleware.reward_models.ngu import NguRewardModel
from middleware.reward_models.pdeil import PdeilRewardModel
from middleware.reward_models.pwil import PwilRewardModel
from middleware.reward_models.red import RedRewardModel
from middleware.reward_models.rnd import RndRewardModel
from middleware.reward_models.settings import OwnRewardModelSettings, RewardModelSettings, SavedSettings, models_in
from middleware.reward_models.trex import DrexRewardModel, TrexRewardModel

_MAKERS: dict[str | None, Callable[[Any, Any], Any]] = {
    "rnd": lambda cfg, envs: RndRewardModel(cfg, envs.observation_space),
    "icm": IcmRewardModel,
    "ngu": NguRewardModel,
    "gail": GailRewardModel,
    "red": RedRewardModel,
    "pwil": PwilRewardModel,
    "pdeil": PdeilRewardModel,
    "trex": TrexRewardModel,
    "drex": DrexRewardModel,
    "guided-cost": GuidedCostRewardModel,
}


def make_reward_model(cfg: Mapping[str, Any], envs: Any) -> Any:
    """The model or models that `reward_model.type` names, as one object; None for `none`.

    `envs` gives the spaces. A process that does not learn gets an empty stand-in. Your own function or class gets
    `reward_model.kwargs`, and a class also whichever of `cfg`, `observation_space` and `action_space` it names, and
    `device` too if it `works_on_device`.
    """
    chosen = models_in(cfg)
    if not chosen:
        return None
    if not task.has_role(Role.LEARNER):
        return Combined({})
    models = {name: _make(settings, cfg, envs) for name, settings in chosen.items()}
    return Combined(models) if len(models) > 1 else models.popitem()[1]


def _make(settings: RewardModelSettings, cfg: Mapping[str, Any], envs: Any) -> Any:
    if isinstance(settings, SavedSettings):
        return FrozenReward(settings, envs, lambda saved: make_reward_model({**cfg, "reward_model": saved}, envs))
    return (
        _own(settings, cfg, envs) if isinstance(settings, OwnRewardModelSettings) else _MAKERS[settings.type](cfg, envs)
    )


def _own(settings: OwnRewardModelSettings, cfg: Mapping[str, Any], envs: Any) -> Any:
    found = imports.resolve(str(settings.type), "reward_model.type", (("estimate",),))
    if inspect.isclass(found):
        offered = {"cfg": cfg, "observation_space": envs.observation_space, "action_space": envs.action_space}
        if getattr(found, "works_on_device", False) is True:
            offered["device"] = choose_device(task.settings.run.device)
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
