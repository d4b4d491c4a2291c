"""Vector environments that take and give tensors on a device, as GPU simulators do."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from engine.data.columns import Columns, map_columns
from engine.envs.infos import InfoReader
from engine.envs.masks import MASK, has_mask
from engine.envs.tensor.backend import TensorBackend
from engine.envs.tensor.spaces import EnvActions, checked_tensor, read_observations, where_rows
from engine.errors import ConfigError
from engine.notices import Notices

_FINAL_OBS = ("final_obs", "final_observation")


class TensorVector(TensorBackend):
    """Simulators write each step into the same buffers, so all that is kept of one is a copy."""

    def __init__(self, vector: VectorEnv, device: torch.device, infos: InfoReader) -> None:
        super().__init__(type(vector.unwrapped).__name__, device)
        if infos.masks is not None:
            raise ConfigError(
                f"{self.name} gives tensors, so info['{MASK}'] is not read. Put the mask in a Dict observation, "
                "or set env.mask_from_info=false."
            )
        self._vector: Any = vector
        self._mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._actions, self._numbers = EnvActions(vector.single_action_space, device), infos.numbers
        self._gave_final_obs = False
        self._notices = Notices()

    def start(self, seed: int) -> Any:
        obs = self._read(self._vector.reset(seed=seed)[0])
        self.state = Columns(obs=obs, resetting=torch.zeros(self._vector.num_envs, device=self.device).bool())
        return obs

    def advance(self, state: Columns, actions: Tensor) -> tuple[Columns, Columns]:
        observations, reward, terminated, truncated, info = self._vector.step(self._actions(actions))
        obs, valid = self._read(observations), ~state["resetting"]
        outcome = Columns(obs=obs, next_obs=obs, reward=torch.where(valid, self._one_each(reward, "reward").float(), 0))
        outcome["terminated"] = valid & self._one_each(terminated, "terminated").bool()
        outcome["truncated"] = valid & self._one_each(truncated, "truncated").bool()
        if_ended = partial(where_rows, ended := outcome["terminated"] | outcome["truncated"])
        self._read_info(info, outcome)
        if self._mode is AutoresetMode.NEXT_STEP:
            outcome["valid"] = valid
            if has_mask(self._vector.single_observation_space):  # the next action is ignored, and may have no choice
                outcome["obs"] = Columns({**obs, MASK: if_ended(torch.ones_like(obs[MASK]), obs[MASK])})
            return Columns(obs=obs, resetting=ended), outcome
        if self._mode is AutoresetMode.SAME_STEP:
            outcome["next_obs"] = map_columns(if_ended, self._last_observations(info, state["obs"]), obs)
        elif ended.any():
            outcome["obs"] = self._read(self._vector.reset(options={"reset_mask": ended})[0])
        return Columns(state, obs=outcome["obs"]), outcome

    def episodes_ended(self) -> None:
        if self._mode is AutoresetMode.SAME_STEP and not self._gave_final_obs:
            self._notices.warn(
                f"{self.name} resets in the step that ends an episode, and gives no info['final_obs']. The "
                "observation before it stands in for the last, also in the value at a time limit."
            )

    def call(self, name: str, *arguments: Any) -> None:
        getattr(self._vector.unwrapped, name)(*arguments)

    def close(self) -> None:
        self._vector.close()

    def _last_observations(self, info: Mapping[str, Any], acted_on: Any) -> Any:
        given = next((info[key] for key in _FINAL_OBS if key in info), None)
        self._gave_final_obs |= given is not None
        return acted_on if given is None else self._read(given, "info['final_obs']")

    def _read_info(self, info: Mapping[str, Any], outcome: Columns) -> None:
        success = info.get("final_info", info).get("is_success")
        if isinstance(success, Tensor):
            outcome["success"] = self._one_each(success, "info['is_success']").to(torch.bool, copy=True)
        if self._numbers is not None:
            self._numbers.on_step(info, ended=False, reduce=_mean)

    def _read(self, observations: Any, what: str = "observation") -> Any:
        space, count = self._vector.single_observation_space, self._vector.num_envs
        return read_observations(space, observations, count, self.device, f"{self.name}'s {what}", copy=True)

    def _one_each(self, value: Any, name: str) -> Tensor:
        flat = value.reshape(-1) if isinstance(value, Tensor) else value
        return checked_tensor(flat, (self._vector.num_envs,), self.device, f"{self.name}'s {name}")


def _mean(value: Any) -> Any:
    return value.float().mean() if isinstance(value, Tensor) and value.ndim == 1 else value
