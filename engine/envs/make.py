"""`make_envs`: the environments of one collector or evaluator."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from engine.config.schema import EngineSettings
from engine.data.batch import to_arrays
from engine.data.columns import map_columns
from engine.envs.sources import EnvFactory, env_factory
from engine.envs.steppers import NOT_REPLAYABLE, SerialStepper, Step, Stepper, SubprocessStepper, VectorStepper
from engine.errors import ConfigError
from engine.notices import log
from engine.runner.task import task
from engine.seeding import derive_seed


class Envs:
    """A group of environments. One is built to learn the spaces; the rest start on the first `reset`."""

    def __init__(
        self, factory: EnvFactory, count: int, seed: int, subprocess: bool = False, evaluation: bool = False
    ) -> None:
        self.example = factory()
        self.num_envs = count
        self.obs: Any = None  # what to act on next; None until the first reset
        self.checkpoint_name = "eval_envs" if evaluation else "envs"
        self._factory, self._subprocess, self._evaluation = factory, subprocess, evaluation
        self._first_seed = self._seed = seed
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
        self.obs = self._stepper.reset(self._seed)
        self._seed = derive_seed(self._seed, "reset")
        return self.obs

    def step(self, actions: np.ndarray) -> Step:
        step = self._stepper.step(actions)
        self.obs = step.obs
        return step

    def state_dict(self) -> dict[str, Any]:
        """The next seed and, in training, the episodes under way. Each evaluation begins with a reset."""
        state = {"seed": self._seed, "num_envs": self.num_envs}
        if self.obs is None or self._evaluation:
            return state
        return {**state, "obs": map_columns(np.copy, self.obs), "episodes": self._stepper.episodes()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Play the saved episodes again. If that fails `obs` is None, and the next reset has fresh seeds."""
        self._seed, self.obs = state["seed"], None
        if "obs" not in state:
            return
        if state["num_envs"] != self.num_envs:
            raise ConfigError(
                f"The run was saved with env.num_envs={state['num_envs']}, which cannot change. Set that."
            )
        problems = [NOT_REPLAYABLE] if state["episodes"] is None else self._stepper.replay(state["episodes"])
        for index, problem in enumerate(problems):
            if problem is not None:
                log.warning(
                    f"Environment {index} cannot go on from where it was saved: {problem}. All environments start "
                    "new episodes, so this run will differ from one that never stopped."
                )
                return
        self.obs = map_columns(np.copy, to_arrays(state["obs"]))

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
        replayable = not self._evaluation
        if isinstance(self.example, VectorEnv):
            return VectorStepper(self.example, replayable)
        if self._subprocess:
            return SubprocessStepper(self._factory, self.num_envs, self._first_seed, replayable)
        envs: list[Any] = [self.example, *(self._factory() for _ in range(self.num_envs - 1))]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise ConfigError("The environment function gave the same object twice. Have it build a new one each time.")
        return SerialStepper(envs, replayable)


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
    envs = Envs(factory, count, seed, settings.env.subprocess, evaluation)
    task.defer(envs.close)
    if not evaluation and envs.num_envs != count:
        raise ConfigError(
            f"env.num_envs is {count}, but the vector environment has {envs.num_envs}. "
            f"Set env.num_envs={envs.num_envs}."
        )
    return envs
