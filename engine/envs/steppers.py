"""Stepping a group of environments, so that every kind gives the same rows."""

import os
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from engine.data.columns import concatenate, map_columns, put
from engine.envs.members import Member, build_in_worker
from engine.envs.replaying import ReplayableMember
from engine.envs.spaces import SpaceReader, each_env_action, to_env_actions
from engine.errors import TreadleError

NOT_REPLAYABLE = "it is of a kind whose episodes cannot be played again"


class Step(NamedTuple):
    """One step of every environment. Nothing in it is shared with an environment."""

    next_obs: Any  # at an episode's end, its true last observation
    reward: list[float]
    terminated: list[bool]
    truncated: list[bool]
    valid: list[bool]  # false where the step was spent on a reset
    obs: Any  # what to act on next
    ended: dict[int, bool | None]  # the environments whose episode ended, each with its info["is_success"]


class Stepper(Protocol):
    def reset(self, seed: int) -> Any:
        """Start new episodes everywhere. Environment i is seeded with `seed + i`."""

    def step(self, actions: np.ndarray) -> Step: ...

    def episodes(self) -> dict[str, Any] | None:
        """What `replay` needs to come back to this point; None if nothing could."""

    def replay(self, saved: Mapping[str, Any]) -> list[str | None]:
        """Take the environments to where `episodes` was called. Returns what went wrong for each, if anything did."""

    def close(self) -> None: ...


class SerialStepper:
    """Plain environments, stepped one after another in this process."""

    def __init__(self, envs: Sequence[gym.Env], replayable: bool) -> None:
        self._envs: list[Any] = [(ReplayableMember if replayable else Member)(env) for env in envs]
        self._replayable = replayable
        self._read = SpaceReader(envs[0].observation_space).one
        self._action_space = envs[0].action_space
        self._valid = [True] * len(envs)

    def reset(self, seed: int) -> Any:
        return _joined([self._read(env.reset(seed=seed + index)[0]) for index, env in enumerate(self._envs)])

    def step(self, actions: np.ndarray) -> Step:
        seen: list[Any] = []
        rewards, terminations, truncations = [], [], []
        ended: dict[int, bool | None] = {}
        for env, action in zip(self._envs, each_env_action(self._action_space, actions), strict=True):
            observation, reward, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                ended[len(seen)] = bool(info["is_success"]) if "is_success" in info else None
            seen.append(self._read(observation))
            rewards.append(reward)
            terminations.append(terminated)
            truncations.append(truncated)
        obs = next_obs = _joined(seen)
        if ended:
            for index in ended:
                seen[index] = self._read(self._envs[index].reset()[0])
            obs = _joined(seen)
        return Step(next_obs, rewards, terminations, truncations, self._valid, obs, ended)

    def episodes(self) -> dict[str, Any] | None:
        return {"members": [env.episode() for env in self._envs]} if self._replayable else None

    def replay(self, saved: Mapping[str, Any]) -> list[str | None]:
        for env, episode in zip(self._envs, saved["members"], strict=True):
            env.saved_episode = episode
        return [env.replay() for env in self._envs]

    def close(self) -> None:
        for env in self._envs:
            env.close()


def _joined(observations: list[Any]) -> Any:
    return observations[0] if len(observations) == 1 else concatenate(observations)


class VectorStepper:
    """A Gymnasium vector environment, under any autoreset mode. Only a bare SyncVectorEnv can be replayed."""

    def __init__(self, vector: VectorEnv, replayable: bool) -> None:
        self._vector: Any = vector
        self._replayable = False
        if replayable and type(vector) is SyncVectorEnv:
            vector.envs, self._replayable = [ReplayableMember(env) for env in vector.envs], True
        self._reader = SpaceReader(vector.single_observation_space)
        self._mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._resetting = np.zeros(vector.num_envs, bool)
        inner = vector.unwrapped
        if self._mode is AutoresetMode.SAME_STEP and isinstance(inner, SyncVectorEnv):
            # Gymnasium does not copy final_obs, so an environment that reuses its array would overwrite it on reset.
            inner.envs = [gym.wrappers.TransformObservation(env, deepcopy, None) for env in inner.envs]

    def reset(self, seed: int) -> Any:
        self._resetting[:] = False
        return self._reader.batch(self._vector.reset(seed=seed)[0])

    def step(self, actions: np.ndarray) -> Step:
        info: dict[str, Any]
        env_actions = to_env_actions(self._vector.single_action_space, actions)
        observations, rewards, terminated, truncated, info = self._vector.step(env_actions)
        obs = next_obs = self._reader.batch(observations)
        valid = ~self._resetting
        terminated, truncated = valid & np.asarray(terminated, bool), valid & np.asarray(truncated, bool)
        rewards = np.where(valid, np.ravel(rewards), 0.0).tolist()
        ends = terminated | truncated
        final_info = info.get("final_info", info)
        reported = final_info.get("_is_success", np.full(len(ends), "is_success" in final_info))
        ended = {i: bool(final_info["is_success"][i]) if reported[i] else None for i in np.flatnonzero(ends).tolist()}
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ends
        elif ended and self._mode is AutoresetMode.SAME_STEP:
            next_obs = map_columns(np.copy, obs)
            for index in ended:
                put(next_obs, [index], self._reader.one(info["final_obs"][index]))
        elif ended:
            obs = self._reader.batch(self._vector.reset(options={"reset_mask": ends})[0])
        return Step(next_obs, rewards, terminated.tolist(), truncated.tolist(), valid.tolist(), obs, ended)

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

    def close(self) -> None:
        self._vector.close()


class SubprocessStepper(VectorStepper):
    """Plain environments, each in a process of its own. `seed` is for the workers' global generators."""

    def __init__(self, factory: Callable[[], Any], count: int, seed: int, replayable: bool) -> None:
        build = partial(build_in_worker, factory, ReplayableMember if replayable else Member)
        members: list[Any] = [partial(build, seed + index, os.getpid()) for index in range(count)]
        self._workers = AsyncVectorEnv(members, context="spawn", autoreset_mode=AutoresetMode.DISABLED)
        self._waiting = False
        super().__init__(self._workers, replayable)
        self._replayable = replayable

    def reset(self, seed: int) -> Any:
        return self._ask(super().reset, seed)

    def step(self, actions: np.ndarray) -> Step:
        return self._ask(super().step, actions)

    def episodes(self) -> dict[str, Any] | None:
        return self._ask(super().episodes)

    def replay(self, saved: Mapping[str, Any]) -> list[str | None]:
        return self._ask(super().replay, saved)

    def _ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self._waiting = True
        try:
            answer = method(*arguments)
        except (EOFError, ConnectionError):
            raise TreadleError("An environment's process died. To see why, set env.subprocess=false.") from None
        self._waiting = False
        return answer

    def close(self) -> None:
        if not self._waiting:
            self._workers.close()
            return
        # Gymnasium would wait for the answer, from workers that may be dead.
        for process in self._workers.processes:
            process.kill()
            process.join()
        self._workers.closed = True
