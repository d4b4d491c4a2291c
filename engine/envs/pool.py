"""EnvPool as a Gymnasium vector environment that can be seeded again."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from engine.data.columns import put, select
from engine.errors import ConfigError, did_you_mean
from engine.extras import import_extra

_SEEDS = 2**31  # EnvPool's are signed 32-bit numbers
_ATARI_FPS = 60


class Pool(VectorEnv):
    """A pool's seed is fixed when it is made, so a reset with a seed makes a new pool."""

    def __init__(self, name: str, count: int, kwargs: Mapping[str, Any]) -> None:
        self._envpool = import_extra("envpool", "env.type=envpool", "envpool")
        if name not in (known := self._envpool.list_all_envs()):
            raise ConfigError(
                f"env.id: EnvPool has no '{name}'.{did_you_mean(name, known)} envpool.list_all_envs() gives its ids."
            )
        self.num_envs, self.metadata = count, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._name, self._kwargs = name, kwargs
        self._pool = self._make(seed=0)
        options = self._pool.config
        self.plays_atari, self.clips_rewards = "episodic_life" in options, options.get("reward_clip", False)
        if self.plays_atari:
            self.metadata["render_fps"] = _ATARI_FPS / options["frame_skip"]
        self.max_episode_steps = options.get("max_episode_steps")
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._pool.close()
            self._pool = self._make(seed % (_SEEDS - self.num_envs))
        return self._pool.reset(options=options)

    def step(self, actions: Any, copies: np.ndarray | None = None) -> Any:
        """With `copies`, only those step, and the actions and the results are theirs alone."""
        return self._pool.step(actions, copies)

    def render(self) -> tuple[np.ndarray, ...] | None:
        pictures = self._pool.render(np.arange(self.num_envs))
        return None if pictures is None else tuple(pictures)

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()

    def _make(self, seed: int) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # of its own bounds, at every pool
            try:
                pool = self._envpool.make_gymnasium(self._name, num_envs=self.num_envs, seed=seed, **self._kwargs)
            except (TypeError, ValueError) as error:
                raise ConfigError(f"env.id: EnvPool cannot build '{self._name}': {error}. Check env.kwargs.") from error
            self.single_observation_space, self.single_action_space = pool.observation_space, pool.action_space
        return pool


class RepeatAction(VectorWrapper):
    """Gymnasium's wrapper of that name, for a pool. A copy takes no more steps once its episode has ended."""

    env: Pool

    def __init__(self, env: VectorEnv, num_repeats: int) -> None:
        if not isinstance(env, Pool):
            raise ValueError("with EnvPool it must be the first wrapper")
        if type(num_repeats) is not int or num_repeats < 1:
            raise ValueError("num_repeats should be a whole number, 1 or more")
        super().__init__(env)
        self._repeats, self._resetting = num_repeats, np.zeros(env.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._resetting[:] = False
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        for _ in range(self._repeats - 1):
            if not len(copies := np.flatnonzero(~(self._resetting | terminated | truncated)).astype(np.int32)):
                break
            later, more, terminated[copies], truncated[copies], told = self.env.step(select(actions, copies), copies)
            reward[copies] += more
            if "reward" in info:  # Atari's, before it is clipped
                told["reward"] += info["reward"][copies]
            put(obs, copies, later)
            put(info, copies, told)
        self._resetting = terminated | truncated
        return obs, reward, terminated, truncated, info
