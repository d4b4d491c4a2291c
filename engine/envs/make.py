"""`make_envs`: the environments of one collector or evaluator."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from engine.config.schema import EngineSettings
from engine.envs.sources import EnvFactory, env_factory
from engine.envs.steppers import SerialStepper, Step, Stepper, SubprocessStepper, VectorStepper
from engine.errors import ConfigError
from engine.runner.task import task
from engine.seeding import derive_seed


class Envs:
    """A group of environments. One is built to learn the spaces; the rest start on the first `reset`."""

    def __init__(self, factory: EnvFactory, count: int, seed: int, subprocess: bool = False) -> None:
        self.example = factory()
        self.num_envs = count
        self._factory, self._seed, self._subprocess = factory, seed, subprocess
        if isinstance(self.example, VectorEnv):
            if subprocess:
                raise ConfigError("env.subprocess cannot apply to a vector environment, which steps itself. Unset it.")
            self.num_envs = self.example.num_envs
            self.observation_space = self.example.single_observation_space
            self.action_space = self.example.single_action_space
        else:
            self.observation_space, self.action_space = self.example.observation_space, self.example.action_space

    def reset(self) -> Any:
        """Start new episodes everywhere, with seeds that no earlier reset used."""
        obs = self._stepper.reset(self._seed)
        self._seed = derive_seed(self._seed, "reset")
        return obs

    def step(self, actions: np.ndarray) -> Step:
        return self._stepper.step(actions)

    def attribute(self, name: str) -> Any | None:
        """An attribute of one environment, under whatever wrappers it has."""
        env = self.example
        if isinstance(env, gym.Env):
            return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
        if members := getattr(env.unwrapped, "env_fns", None):
            return Envs(members[0], 1, 0).attribute(name)
        return getattr(env.unwrapped, name, None)

    def close(self) -> None:
        stepper = vars(self).pop("_stepper", None)
        if stepper is not None:
            stepper.close()
        if stepper is None or self._subprocess:
            self.example.close()

    @cached_property
    def _stepper(self) -> Stepper:
        if isinstance(self.example, VectorEnv):
            return VectorStepper(self.example)
        if self._subprocess:
            return SubprocessStepper(self._factory, self.num_envs, self._seed)
        envs: list[Any] = [self.example, *(self._factory() for _ in range(self.num_envs - 1))]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise ConfigError("The environment function gave the same object twice. Have it build a new one each time.")
        return SerialStepper(envs)


def make_envs(cfg: Mapping[str, Any], evaluation: bool = False, env: Any = None) -> Envs:
    """The environments that `cfg.env` describes. The current task closes them when it ends.

    `env` takes the place of `cfg.env.id`: an id, a function that builds an environment, or a vector environment.
    """
    settings = EngineSettings.of(cfg)
    count = min(settings.eval.num_envs, settings.eval.episodes) if evaluation else settings.env.num_envs
    if isinstance(env, VectorEnv):
        factory: EnvFactory = lambda: env  # noqa: E731
    else:
        factory = env_factory(settings.env.id if env is None else env, settings.env.kwargs, count)
    router = task.router
    again = [f"restart {router.restarts}"] if router.restarts else []  # or it would repeat what it failed on
    seed = derive_seed(settings.seed, "evaluation" if evaluation else "training", *again) + router.index * count
    envs = Envs(factory, count, seed, settings.env.subprocess)
    task.defer(envs.close)
    if not evaluation and envs.num_envs != count:
        raise ConfigError(
            f"env.num_envs is {count}, but the vector environment has {envs.num_envs}. "
            f"Set env.num_envs={envs.num_envs}."
        )
    return envs
