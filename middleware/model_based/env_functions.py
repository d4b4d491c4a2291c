"""What the user tells a learned model about the environment: how it pays, and when it terminates."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space

from engine.config import imports
from engine.data.columns import Columns
from engine.envs.spaces import to_env_actions
from engine.errors import ConfigError
from engine.notices import Notices

_SIGNATURE = "module:function, which takes arrays of obs, action and next_obs, and returns"
_REWARD_TOLERANCE = 0.1  # of the real rewards' deviation


class KnownRules:
    """The functions that `<group>.reward` and `<group>.terminated` name. They get actions as the environment does."""

    def __init__(self, group: str, reward: str | None, terminated: str | None, action_space: Space) -> None:
        if reward is None:
            raise ConfigError(
                f"Imagined steps need rewards. Set {group}.reward={_SIGNATURE} each row's reward, "
                f"or set {group}.reward=learned."
            )
        self.learns_reward = reward == "learned"
        self._group, self._space, self._notices = group, action_space, Notices()
        names = {"reward": None if self.learns_reward else reward, "terminated": terminated}
        self._functions = {key: self._resolved(key, name) for key, name in names.items() if name}

    def reward(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        return self._call("reward", "iuf", "a finite number", obs, action, next_obs).astype(np.float32)

    def terminated(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        if "terminated" not in self._functions:
            return np.zeros(len(obs), bool)
        return self._call("terminated", "b", "a bool", obs, action, next_obs)

    def check_against(self, real: Columns) -> None:
        steps = real.obs, real.action, real.next_obs
        if (self.terminated(*steps) != real.terminated).any():
            if "terminated" not in self._functions:
                raise ConfigError(
                    f"Real episodes terminate, but imagined ones never would. Set {self._group}.terminated="
                    f"{_SIGNATURE} whether each row ends its episode."
                )
            self._disagrees("terminated")
        if not self.learns_reward:
            error = np.abs(self.reward(*steps) - real.reward).mean()
            if error > _REWARD_TOLERANCE * real.reward.std() + 1e-5 * np.abs(real.reward).max():
                self._disagrees("reward")

    def _disagrees(self, key: str) -> None:
        self._notices.warn(f"{self._group}.{key} disagrees with the environment about real rows. Check its rule.")

    def _resolved(self, key: str, name: str) -> Callable[..., Any]:
        function = imports.resolve(name, f"{self._group}.{key}")
        if not imports.takes(function, "obs", "action", "next_obs"):
            raise ConfigError(f"{self._group}.{key}: {name} should be a function of obs, action, next_obs.")
        return function

    def _call(
        self, key: str, kinds: str, wanted: str, obs: np.ndarray, action: np.ndarray, next_obs: Any
    ) -> np.ndarray:
        steps = obs.copy(), to_env_actions(self._space, action), next_obs.copy()
        rule = f"{self._group}.{key} gets arrays of {len(obs)} rows, and should return {wanted} for each"
        try:
            values = np.asarray(self._functions[key](*steps))
        except (TypeError, ValueError, IndexError) as error:  # as from a function written for one step
            raise ConfigError(f"{rule}, but it raised {error!r}.") from error
        if values.shape != (len(obs),) or values.dtype.kind not in kinds or not np.isfinite(values).all():
            raise ConfigError(f"{rule} (got {values.dtype} of shape {list(values.shape)}).")
        return values
