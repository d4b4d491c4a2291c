"""Stepping a group of environments, so that every kind gives the same rows."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from engine.data.columns import map_columns
from engine.envs.carried import Moments
from engine.envs.checks import WHOLE_INFO, CheckedEnv, CheckedObservations, build_in_worker
from engine.envs.infos import InfoReader, info_of_one
from engine.envs.layers import members_of
from engine.envs.masks import MASK, has_mask
from engine.envs.processes import EnvProcesses
from engine.envs.restore import ReplayableMember
from engine.envs.spaces import SpaceReader, each_env_action, to_env_actions
from engine.errors import ConfigError, TreadleError
from engine.signals import blocked_in_spawned_children

NOT_REPLAYABLE = "it is of a kind whose episodes cannot be played again"


class GivesTensorsError(Exception):
    """A vector environment's reset has shown that it needs another backend."""

    def __init__(self, device: torch.device) -> None:
        self.device = device


class Step(NamedTuple):
    """One step of every environment. Nothing in it is shared with an environment."""

    next_obs: Any  # at an episode's end, its true last observation
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray  # false where the step was spent on a reset
    obs: Any  # what to act on next
    ended: dict[int, bool | None]  # the environments whose episode ended, each with its info["is_success"]
    info: np.ndarray | None = None  # packed, if `Envs.keep_info` has asked for it

    def starting(self) -> np.ndarray:
        """Where `obs` does not follow on from what was last acted on."""
        return np.logical_or(self.terminated, self.truncated) | np.logical_not(self.valid)


class VectorBackend(Protocol):
    def reset(self, seed: int) -> Any:
        """Start new episodes everywhere. Environment i is seeded with `seed + i`."""

    def step(self, actions: np.ndarray) -> Step: ...

    def episodes(self) -> dict[str, Any] | None:
        """What `replay` needs to come back to this point; None if nothing could."""

    def replay(self, saved: Mapping[str, Any]) -> list[str | None]:
        """Take the environments to where `episodes` was called. Returns what went wrong for each, if anything did."""

    def call(self, name: str, *arguments: Any) -> None: ...

    def close(self) -> None: ...


class SerialStepper:
    """Plain environments, stepped one after another in this process."""

    def __init__(self, envs: Sequence[gym.Env], infos: InfoReader, replayable: bool) -> None:
        self._envs: list[Any] = [(ReplayableMember if replayable else CheckedEnv)(env) for env in envs]
        self._infos, self._replayable = infos, replayable
        self._reader, self._action_space = SpaceReader(envs[0].observation_space), envs[0].action_space
        self._valid, self._no_ends = np.ones(len(envs), bool), np.zeros(len(envs), bool)  # steps share these

    def reset(self, seed: int) -> Any:
        obs = self._reader.empty(len(self._envs))
        for index in range(len(self._envs)):
            self._reset_one(obs, index, seed + index)
        return obs

    def step(self, actions: np.ndarray) -> Step:
        envs, infos, put, count = self._envs, self._infos, self._reader.put, len(self._envs)
        if len(actions) != count:
            raise TreadleError(f"There are {count} environments, and {len(actions)} actions for them.")
        next_obs, rewards, flags = self._reader.empty(count), np.empty(count), (self._no_ends, self._no_ends)
        ended: dict[int, bool | None] = {}
        each = each_env_action(self._action_space, actions)
        for index in range(count):
            observation, rewards[index], terminated, truncated, info = envs[index].step(each[index])
            if infos.thorough:
                infos.on_step(index, info, terminated or truncated)
            if terminated or truncated:
                flags = flags if ended else (self._no_ends.copy(), self._no_ends.copy())
                flags[0][index], flags[1][index], ended[index] = terminated, truncated, infos.on_end(index, info)
            put(next_obs, index, observation)
        obs = map_columns(np.ndarray.copy, next_obs) if ended else next_obs
        for index in ended:
            self._reset_one(obs, index, None)
        return Step(next_obs, rewards, *flags, self._valid, obs, ended)

    def episodes(self) -> dict[str, Any] | None:
        return {"members": [env.episode() for env in self._envs]} if self._replayable else None

    def replay(self, saved: Mapping[str, Any]) -> list[str | None]:
        for env, episode in zip(self._envs, saved["members"], strict=True):
            env.saved_episode = episode
        return [env.replay() for env in self._envs]

    def call(self, name: str, *arguments: Any) -> None:
        for env in self._envs:
            env.get_wrapper_attr(name)(*deepcopy(arguments))

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _reset_one(self, obs: Any, index: int, seed: int | None) -> None:
        observation, info = self._envs[index].reset(seed=seed)
        self._infos.on_reset(index, info)
        self._reader.put(obs, index, observation)


class VectorStepper:
    """A Gymnasium vector environment, under any autoreset mode. Only a bare SyncVectorEnv can be replayed."""

    def __init__(self, vector: VectorEnv, infos: InfoReader, replayable: bool) -> None:
        self._vector: Any = vector
        self._infos, self._replayable = infos, False
        if type(vector) is SyncVectorEnv:
            kind, self._replayable = ReplayableMember if replayable else CheckedEnv, replayable
            vector.envs = [kind(env) for env in vector.envs]
        members = members_of(vector)
        members[:] = map(CheckedObservations, members)
        self._reader = SpaceReader(vector.single_observation_space)
        self._mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._resetting = np.zeros(vector.num_envs, bool)
        inner = vector.unwrapped
        if self._mode is AutoresetMode.SAME_STEP and isinstance(inner, SyncVectorEnv):
            # Gymnasium does not copy final_obs, so an environment that reuses its array would overwrite it on reset.
            inner.envs = [gym.wrappers.TransformObservation(env, deepcopy, None) for env in inner.envs]

    def reset(self, seed: int) -> Any:
        self._resetting[:] = False
        observations, info = self._vector.reset(seed=seed)
        if (device := _device_to_step_on(self._vector, observations)) is not None:
            raise GivesTensorsError(device)
        if isinstance(info, list | tuple):
            raise ConfigError(f"{self._vector}'s info should be one dict for all its environments, and is {info!r}.")
        return self._after_reset(range(self._vector.num_envs), observations, info)

    def step(self, actions: np.ndarray) -> Step:
        info: dict[str, Any]
        env_actions = to_env_actions(self._vector.single_action_space, actions)
        observations, rewards, terminated, truncated, info = self._vector.step(env_actions)
        obs = next_obs = self._reader.batch(observations)
        valid = ~self._resetting
        terminated, truncated = valid & np.asarray(terminated, bool), valid & np.asarray(truncated, bool)
        if len(flat := np.ravel(rewards)) != len(valid):
            raise ConfigError(f"{self._vector}'s reward should be one number each, and has shape {np.shape(rewards)}.")
        rewards = np.where(valid, flat.astype(float, copy=False), 0.0)
        ends = terminated | truncated
        ended = self._read_infos(info, ends)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ends
            if ended and has_mask(self._vector.single_observation_space):
                obs = map_columns(np.copy, obs)
                obs[MASK][ends] = 1  # the next action is ignored, and the last mask may allow none
        elif ended and self._mode is AutoresetMode.SAME_STEP:
            next_obs = map_columns(np.copy, obs)
            for index in ended:
                self._reader.put(next_obs, index, info["final_obs"][index])
        elif ended:
            obs = self._after_reset(ended, *self._vector.reset(options={"reset_mask": ends}))
        return Step(next_obs, rewards, terminated, truncated, valid, obs, ended)

    def episodes(self) -> dict[str, Any] | None:
        if not self._replayable:
            return None
        return {"members": list(self._vector.call("episode")), "resetting": self._resetting.copy()}

    def replay(self, saved: Mapping[str, Any]) -> list[str | None]:
        if not self._replayable:
            return [NOT_REPLAYABLE]
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting[:] = self._vector._autoreset_envs[:] = saved.get("resetting", False)
        self._vector.set_attr("saved_episode", saved["members"])
        return list(self._vector.call("replay"))

    def call(self, name: str, *arguments: Any) -> None:
        inner = self._vector.unwrapped  # one that is made of no members has the method itself
        getattr(inner, name)(*arguments) if hasattr(inner, name) else inner.call(name, *arguments)

    def close(self) -> None:
        self._vector.close()

    def _after_reset(self, indices: Iterable[int], observations: Any, info: dict[str, Any]) -> Any:
        for index in indices if self._infos.thorough else ():
            self._infos.on_reset(index, self._info_of(info, index))
        return self._reader.batch(observations)

    def _read_infos(self, info: dict[str, Any], ends: np.ndarray) -> dict[int, bool | None]:
        if not (self._infos.thorough or self._infos.tells_of_ends(info)):
            return dict.fromkeys(ends.nonzero()[0].tolist())
        ended = {}
        for index in range(len(ends)) if self._infos.thorough else np.flatnonzero(ends).tolist():
            own = self._info_of(info, index)
            if self._resetting[index]:
                self._infos.on_reset(index, own)
                continue
            was_reset = ends[index] and self._mode is AutoresetMode.SAME_STEP
            of_step = own.get("final_info", {}) if was_reset else own
            self._infos.on_step(index, of_step, ends[index])
            if ends[index]:
                ended[index] = self._infos.on_end(index, of_step)
            if was_reset:
                self._infos.on_reset(index, own)
        return ended

    def _info_of(self, info: dict[str, Any], index: int) -> dict[str, Any]:
        return info_of_one(info, index)


def _device_to_step_on(vector: VectorEnv, observations: Any) -> torch.device | None:
    """Where the environment wants its actions, by what its reset gave. None if it takes arrays."""
    while isinstance(observations, Mapping | tuple) and observations:
        observations = next(iter(observations.values() if isinstance(observations, Mapping) else observations))
    if not isinstance(observations, torch.Tensor):
        return None
    return observations.device if not observations.is_cpu or hasattr(vector.unwrapped, "is_vector_env") else None


class SubprocessStepper(VectorStepper):
    """Plain environments, each in a process of its own. `seed` is for the workers' global generators."""

    def __init__(self, factory: Callable[[], Any], count: int, seed: int, infos: InfoReader, replayable: bool) -> None:
        build = partial(build_in_worker, factory, ReplayableMember if replayable else CheckedEnv)
        members: list[Any] = [partial(build, seed + index, os.getpid()) for index in range(count)]
        with blocked_in_spawned_children():
            self._workers = AsyncVectorEnv(members, context="spawn", autoreset_mode=AutoresetMode.DISABLED)
        self._processes, self._waiting = EnvProcesses(self._workers), False
        super().__init__(self._workers, infos, replayable)
        self._replayable = replayable

    def reset(self, seed: int) -> Any:
        return self._ask(super().reset, seed)

    def step(self, actions: np.ndarray) -> Step:
        return self._ask(super().step, actions)

    def episodes(self) -> dict[str, Any] | None:
        return self._ask(super().episodes)

    def replay(self, saved: Mapping[str, Any]) -> list[str | None]:
        return self._ask(super().replay, saved)

    def call(self, name: str, *arguments: Any) -> None:
        self._ask(super().call, name, *arguments)

    def moments(self) -> list[list[Moments]]:
        return list(self._ask(self._workers.get_attr, "moments"))

    def freeze_moments(self, moments: list[Moments]) -> None:
        self._ask(self._workers.set_attr, "moments", [moments] * self._workers.num_envs)

    def _info_of(self, info: dict[str, Any], index: int) -> dict[str, Any]:
        return info[WHOLE_INFO][index][0]

    def _ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self._waiting = True
        try:
            answer = method(*arguments)
        except (EOFError, ConnectionError):
            raise TreadleError("An environment's process died. To see why, set env.subprocess=false.") from None
        self._waiting = False
        return answer

    def close(self) -> None:
        with self._processes.closing(unanswered=self._waiting):
            self._workers.close()
