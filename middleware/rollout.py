"""A policy acting in a group of environments, for collectors and the evaluator alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from engine.data.batch import to_arrays
from engine.data.columns import Columns, map_columns, stack
from engine.data.returns import discount_of
from engine.envs.make import Envs
from engine.envs.spaces import no_action
from engine.envs.steppers import Step
from engine.runner.task import task
from policies.contract import Policy


class Episode(NamedTuple):
    env: int
    reward: float  # the environment's own
    length: int
    success: bool | None


class Transition(NamedTuple):
    obs: Any
    action: np.ndarray
    extras: dict[str, Any]
    step: Step


class Rollout:
    """Carries observations, recurrent state and episode totals from one step to the next. Resets on creation."""

    def __init__(self, policy: Policy, envs: Envs) -> None:
        self.finished: list[Episode] = []  # for the caller to empty
        self.returns = [0.0] * envs.num_envs
        self.lengths = [0] * envs.num_envs
        self._policy, self._envs = policy, envs
        self._crew = task.crew
        self._obs = envs.reset()
        self._memory = self._initial_memory = initial_memory(policy, envs.action_space, envs.num_envs)

    def step(self, explore: bool, exploration: Mapping[str, Any]) -> Transition:
        obs, memory = self._obs, self._memory
        action, state, extras = self._policy.compute_actions(obs, **memory, explore=explore, **exploration)
        step = self._envs.step(action)
        self._obs = step.obs
        if self._crew is not None:
            self._crew.stepped(sum(step.valid))
        for index, reward in enumerate(step.reward):
            self.returns[index] += reward
            self.lengths[index] += step.valid[index]
        for index, success in step.ended.items():
            self.finished.append(Episode(index, self.returns[index], self.lengths[index], success))
            self.returns[index], self.lengths[index] = 0.0, 0
        if memory:
            extras = {**extras, "state_in": memory["state"]}
            self._remember(Columns(state=state, prev_action=action, prev_reward=np.array(step.reward, np.float32)))
        return Transition(obs, action, extras, step)

    def _remember(self, memory: Columns) -> None:
        starting = np.array(self.lengths) == 0

        def forget(now: np.ndarray, initial: np.ndarray) -> np.ndarray:
            return np.where(starting.reshape(-1, *[1] * (now.ndim - 1)), initial, now)

        self._memory = map_columns(forget, memory, self._initial_memory)


def initial_memory(policy: Policy, action_space: Space, count: int) -> dict[str, Any]:
    """What a recurrent policy is given, beside the observation, at an episode's first step."""
    state = policy.get_initial_state()
    if state is None:
        return {}
    memory = {"state": to_arrays(state), "prev_action": no_action(action_space), "prev_reward": np.float32(0)}
    return stack([memory] * count)


def fragment_of(transitions: Sequence[Transition], gamma: float) -> Columns:
    """The [T, envs] columns of consecutive steps."""
    obs, actions, extras, steps = zip(*transitions, strict=True)
    next_obs, rewards, terminations, truncations, valid, *_ = zip(*steps, strict=True)
    terminated = np.array(terminations)
    return Columns(
        obs=stack(obs),
        action=np.array(actions),
        reward=np.array(rewards, np.float32),
        next_obs=stack(next_obs),
        terminated=terminated,
        truncated=np.array(truncations),
        discount=discount_of(terminated, gamma),
        valid=np.array(valid),
        **stack(extras),
    )
