"""A policy acting in a group of environments, for collectors and the evaluator alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from engine.data.batch import to_arrays
from engine.data.columns import Columns, map_columns, stack
from engine.data.reserved import refuse_reserved
from engine.data.returns import discount_of
from engine.envs.kept_info import INFO
from engine.envs.make import Envs
from engine.envs.spaces import no_action
from engine.envs.vector import Step
from engine.runner.task import task
from policies.core.contract import Policy


class Episode(NamedTuple):
    env: int
    reward: float  # the environment's own
    length: int
    success: bool | None
    by_agent: Mapping[str, float] | None = None  # with several agents, each one's return


class Transition(NamedTuple):
    obs: Any
    action: np.ndarray
    extras: dict[str, Any]
    step: Step


class Rollout:
    """Carries observations, recurrent state and episode totals from one step to the next.

    Its first step resets the environments, unless it and they were both loaded in mid-episode.
    """

    def __init__(self, policy: Policy, envs: Envs) -> None:
        self.finished: list[Episode] = []  # for the caller to empty
        self.returns = [0.0] * envs.num_envs
        self.lengths = [0] * envs.num_envs
        self.restarted = False  # the loaded episodes could not go on; for the caller to clear
        self._policy, self._envs = policy, envs
        self._coordinator = task.coordinator
        self._begun = self._has_acted = False
        self._obs: Any = None
        self._memory = self._initial_memory = initial_memory(policy, envs.action_space, envs.num_envs)

    def step(self, explore: bool, exploration: Mapping[str, Any]) -> Transition:
        if self._obs is None:
            self.begin()
        obs, memory = self._obs, self._memory
        action, state, extras = self._policy.compute_actions(obs, **memory, explore=explore, **exploration)
        if not self._has_acted:
            self._has_acted = True
            refuse_reserved(self._policy, extras)
        step = self._envs.step(action)
        self._obs = step.obs
        self._coordinator.stepped(sum(step.valid))
        for index, reward in enumerate(step.reward):
            self.returns[index] += reward
            self.lengths[index] += step.valid[index]
        for index, success in step.ended.items():
            own_return = self._envs.own_return(index, self.returns[index])
            self.finished.append(Episode(index, own_return, self.lengths[index], success))
            self.returns[index], self.lengths[index] = 0.0, 0
        if memory:
            extras = {**extras, "state_in": memory["state"]}
            self._remember(Columns(state=state, prev_action=action, prev_reward=np.array(step.reward, np.float32)))
        return Transition(obs, action, extras, step)

    def cut_off(self, env: int) -> Episode:
        """The episode that is under way there, as if it ended now."""
        return Episode(env, self.returns[env], self.lengths[env], None)

    def state_dict(self) -> dict[str, Any]:
        return {
            "begun": self._begun,
            "finished": [tuple(episode) for episode in self.finished],
            "returns": self.returns.copy(),
            "lengths": self.lengths.copy(),
            "memory": map_columns(np.copy, self._memory),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._begun, self._obs = state["begun"], None
        if self._begun:
            self.finished = [Episode(*episode) for episode in state["finished"]]
            self.returns, self.lengths = list(state["returns"]), list(state["lengths"])
            self._memory = to_arrays(state["memory"])

    def begin(self) -> None:
        envs, self._coordinator = self._envs, task.coordinator
        if self._begun and envs.obs is not None:
            self._obs = envs.obs
            return
        self._obs, self._memory = envs.reset(), self._initial_memory
        self.returns, self.lengths = [0.0] * envs.num_envs, [0] * envs.num_envs
        self.restarted, self._begun = self._begun, True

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
    """The [T, envs] columns of consecutive steps. A policy's own column `gamma` takes the place of `gamma`."""
    obs, actions, extras, steps = zip(*transitions, strict=True)
    next_obs, rewards, terminations, truncations, valid, *_ = zip(*steps, strict=True)
    terminated, own = np.array(terminations), stack(extras)
    if steps[0].info is not None:
        own[INFO] = np.array([step.info for step in steps])
    return Columns(
        obs=stack(obs),
        action=np.array(actions),
        reward=np.array(rewards, np.float32),
        next_obs=stack(next_obs),
        terminated=terminated,
        truncated=np.array(truncations),
        discount=discount_of(terminated, own.get("gamma", gamma)),
        valid=np.array(valid),
        **own,
    )
