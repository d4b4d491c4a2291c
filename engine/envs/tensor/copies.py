"""Copies of a `TensorEnv`, with their time limit and their resets."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from gymnasium import Space
from gymnasium.vector import VectorEnv
from torch import Tensor

from engine.data.columns import Columns, form_of, leaves, map_columns, map_paths
from engine.data.transfers import to_device
from engine.devices import seeded_draws
from engine.envs.tensor.backend import TensorBackend, copied_to_host
from engine.envs.tensor.contract import TensorEnv
from engine.envs.tensor.spaces import EnvActions, checked_tensor, read_observations, where_rows
from engine.errors import ConfigError
from engine.seeding import derive_seed


def making_tensors_on(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "cpu" else device  # which slows each of torch's calls down


class TensorCopies(TensorBackend, VectorEnv):  # type: ignore[misc]
    """It has the spaces and the size of a vector environment, and is its own backend."""

    is_pure = True

    def __init__(self, env: TensorEnv, count: int, device: torch.device) -> None:
        super().__init__(type(env).__name__, device)
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), Space):
                raise ConfigError(f"{self.name} needs `{name}`, the Gymnasium space of one copy. Add it.")
        limit = env.max_episode_steps
        if limit is not None and (type(limit) is not int or limit < 1):
            raise ConfigError(f"{self.name}'s max_episode_steps should be 1 or more, or None (got {limit!r}).")
        self.env, self.num_envs = env, count
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self._actions = EnvActions(env.action_space, device)
        self._seed = 0  # of the next draws. A number can be saved on one kind of device and loaded on another

    def start(self, seed: int) -> Any:
        self._seed = derive_seed(seed, "draws")
        with self.stepping(), torch.no_grad(), making_tensors_on(self.device):
            # It may be a constant of the environment's, which a step in place would change.
            state = map_columns(Tensor.clone, self._checked(self.env.reset(self.num_envs), "reset"))
            self.state = Columns(env=state, steps=torch.zeros(self.num_envs, dtype=torch.int64))
            return self._observed(state)

    def advance(self, state: Columns, actions: Tensor) -> tuple[Columns, Columns]:
        with making_tensors_on(self.device):
            stepped, reward, terminated = self._stepped(state["env"], self._actions(actions))
            self._check_form(stepped, state["env"])
            outcome = Columns(
                next_obs=map_columns(Tensor.clone, self._observed(stepped)), reward=reward, terminated=terminated
            )
            if (success := self.env.is_success(stepped)) is not None:
                outcome["success"] = self._flags(success, "is_success")
            # Every copy draws a new episode at every step, since which ones need it is not known off the device.
            fresh = self._checked(self.env.reset(self.num_envs), "reset")
            first_obs = self._observed(fresh)
        self._check_form(stepped, fresh)
        steps, limit = state["steps"] + 1, self.env.max_episode_steps
        outcome["truncated"] = torch.zeros_like(terminated) if limit is None else steps >= limit
        if_ended = partial(where_rows, ended := terminated | outcome["truncated"])
        outcome["obs"] = map_columns(if_ended, first_obs, outcome["next_obs"])
        return Columns(env=map_columns(if_ended, fresh, stepped), steps=steps.masked_fill_(ended, 0)), outcome

    def next_seed(self) -> int:
        self._seed += 1
        return self._seed

    def stepping(self) -> AbstractContextManager[None]:
        return seeded_draws(self.next_seed(), self.device)

    def episodes(self) -> dict[str, Any]:
        return {"state": copied_to_host(self.state), "seed": self._seed}

    def replay(self, saved: Mapping[str, Any]) -> list[str | None]:
        self.start(0)
        if "state" not in saved or _shapes(saved["state"]) != _shapes(self.state):
            return ["its state now has other parts or shapes"]
        loaded = to_device(saved["state"], self.device)
        self.state, self._seed = map_columns(Tensor.copy_, map_columns(Tensor.clone, self.state), loaded), saved["seed"]
        return []

    def call(self, name: str, *arguments: Any) -> None:
        self.calls += 1
        with making_tensors_on(self.device):
            getattr(self.env, name)(*arguments)

    def _stepped(self, state: Any, actions: Any) -> tuple[Any, Tensor, Tensor]:
        result = self.env.step(map_columns(Tensor.detach, state), actions)
        if not isinstance(result, tuple) or len(result) != 3:
            got = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
            raise ConfigError(f"{self.name}.step should return (state, reward, terminated), but it gave {got}.")
        reward, terminated = self._one_each(result[1], "reward"), self._flags(result[2], "terminated")
        # What is recorded is a copy, since the environment may write its next step into the same tensors.
        return self._checked(result[0], "step"), reward.to(torch.float32, copy=True), terminated

    def _check_form(self, stepped: Any, fresh: Any) -> None:
        if form_of(fresh) != form_of(stepped):
            raise ConfigError(f"{self.name}.step should give a state like reset's: {_difference(stepped, fresh)}.")

    def _observed(self, state: Any) -> Any:
        what = f"{self.name}'s observation"
        return read_observations(self.env.observation_space, self.env.observe(state), self.num_envs, self.device, what)

    def _one_each(self, value: object, name: str) -> Tensor:
        return checked_tensor(value, (self.num_envs,), self.device, f"{self.name}'s {name}")

    def _flags(self, value: object, name: str) -> Tensor:
        if (flags := self._one_each(value, name)).is_floating_point():  # a NaN would count as true
            raise ConfigError(f"{self.name}'s {name} should be booleans, as a comparison gives, but is {flags.dtype}.")
        return flags.to(torch.bool, copy=True)

    def _checked(self, state: Any, method: str) -> Any:
        def check(path: tuple[str, ...], part: Any) -> Tensor:
            what = f"The state{''.join(f'[{key!r}]' for key in path)} from {self.name}.{method}"
            return checked_tensor(part, (self.num_envs, *getattr(part, "shape", ())[1:]), self.device, what)

        return map_paths(check, state)


def _shapes(state: Any) -> dict[tuple[str, ...], list[int]]:
    return {path: list(part.shape) for path, part in leaves(state)}


def _difference(stepped: Any, fresh: Any) -> str:
    def described(state: Any) -> str:
        return ", ".join(f"{'.'.join(path)} {part.dtype} {list(part.shape)}".strip() for path, part in leaves(state))

    return f"it gave {described(stepped)}, and reset gave {described(fresh)}"
