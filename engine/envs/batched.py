"""Simulators that are a batch of environments, though they derive from `gymnasium.Env`."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv

from engine.errors import ConfigError


class BatchedEnv(VectorEnv):
    """A `gymnasium.Env` that says `is_vector_env`, as Isaac Lab's do. It resets a copy in the step that ends it."""

    def __init__(self, env: gym.Env) -> None:
        self.env, inner = env, env.unwrapped
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            if not env.has_wrapper_attr(name):
                raise ConfigError(f"{type(inner).__name__} says that it is_vector_env, but it has no {name}. Add it.")
            setattr(self, name, env.get_wrapper_attr(name))
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, **inner.metadata}

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()


def as_vector_if_batched(env: Any) -> Any:
    return BatchedEnv(env) if isinstance(env, gym.Env) and getattr(env.unwrapped, "is_vector_env", False) else env
