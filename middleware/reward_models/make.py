"""From `reward_model.type` to a reward model."""

import inspect
from collections.abc import Mapping
from functools import partial, update_wrapper
from typing import Any

from engine.datasets.dataset import Dataset
from engine.datasets.load import load_dataset
from engine.devices import choose_device
from engine.envs.make import Envs
from engine.errors import ConfigError
from engine.runner.roles import Role
from engine.runner.task import task
from middleware.reward_models.combined import Combined
from middleware.reward_models.settings import REWARD_MODELS, RewardModelSettings, models_in
from policies.core.contract import Policy


def make_reward_model(cfg: Mapping[str, Any], envs: Envs | Dataset, *, policy: Policy | None = None) -> Any:
    """The model or models that `reward_model.type` names, as one object; None for `none`.

    `envs` gives the spaces. A process that does not learn gets an empty stand-in. A function or class gets
    `reward_model.kwargs`, and whichever of `cfg`, `envs`, `policy`, `dataset`, `observation_space` and `action_space`
    it names, and `device` too if it `works_on_device`.
    """
    chosen = models_in(cfg)
    if not chosen:
        return None
    if not task.has_role(Role.LEARNER):
        return Combined({})
    models = {name: _make(settings, cfg, envs, policy) for name, settings in chosen.items()}
    return Combined(models) if len(models) > 1 else models.popitem()[1]


def _make(settings: RewardModelSettings, cfg: Mapping[str, Any], envs: Envs | Dataset, policy: Policy | None) -> Any:
    found, kwargs, wanted = settings.call()
    if "policy" in wanted and policy is None and inspect.signature(found).parameters["policy"].default is not None:
        raise ConfigError(f"The reward model {settings.type} needs the policy. Pass make_reward_model policy=policy.")
    device = choose_device(task.settings.run.device)
    supplied: dict[str, object] = {"cfg": cfg, "envs": envs, "policy": policy, "device": device}
    supplied |= {"observation_space": envs.observation_space, "action_space": envs.action_space}
    if "dataset" in wanted:
        needs_rewards = getattr(found, "needs_rewards", False)
        load = partial(load_dataset, cfg.get("data") or {}, envs, needs_rewards=needs_rewards)
        supplied["dataset"] = envs if isinstance(envs, Dataset) else load()
    arguments = {name: supplied[name] for name in wanted} | kwargs
    if inspect.isclass(found):
        with REWARD_MODELS.explaining(found, kwargs, settings._path):
            return found(**arguments)
    return update_wrapper(partial(found, **arguments), found) if inspect.isfunction(found) else found
