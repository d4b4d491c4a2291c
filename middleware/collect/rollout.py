"""A policy acting in a group of environments, for collectors and the evaluator alike."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple, cast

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
from policies.core.built import BuiltPolicy, is_built_in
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


class Collected(NamedTuple):
    fragment: Columns
    steps: int  # the valid ones
    figures: dict[str, list[float]]  # to log: `return` and `length` for each episode that ended, and any others


def figures_of(episodes: Sequence[Episode]) -> dict[str, list[float]]:
    if not episodes:
        return {}
    _, returns, lengths, successes, by_agent = zip(*episodes, strict=True)
    figures = {"return": list(returns), "length": list(map(float, lengths))}
    if successes.count(None) < len(successes):
        figures["success"] = [float(success) for success in successes if success is not None]
    for each in filter(None, by_agent):
        for agent, value in each.items():
            figures.setdefault(f"return/{agent}", []).append(value)
    return figures


class Rollout:
    """Carries observations, recurrent state and episode totals from one step to the next.

    Its first step resets the environments, unless it and they were both loaded in mid-episode.
    """

    def __init__(self, policy: Policy, envs: Envs, gamma: float = 1.0) -> None:
        self.finished: list[Episode] = []  # for the caller to empty
        self.returns, self.lengths = np.zeros(envs.num_envs), np.zeros(envs.num_envs, np.int64)
        self.restarted = False  # the loaded episodes could not go on; for the caller to clear
        self._policy, self._envs, self._gamma = policy, envs, gamma
        self._coordinator = task.coordinator
        self._begun = self._has_acted = False
        self._obs: Any = None
        self._memory = self._initial_memory = initial_memory(policy, envs.action_space, envs.num_envs)

    def collect(self, steps: int, exploration: Mapping[str, Any]) -> Collected:
        """The [steps, envs] columns of so many exploring steps."""
        if self._obs is None:
            self.begin()
        if not self._acts_as_built(exploration):
            return self.collected([self.step(True, exploration) for _ in range(steps)])
        act = cast(BuiltPolicy, self._policy).exploring(steps, self._envs.num_envs, exploration)
        return self.collected([self._advance(*act(self._obs, self._memory)) for _ in range(steps)])

    def step(self, explore: bool, exploration: Mapping[str, Any]) -> Transition:
        if self._obs is None:
            self.begin()
        action, state, extras = self._policy.compute_actions(self._obs, **self._memory, explore=explore, **exploration)
        if not self._has_acted:
            self._has_acted = True
            refuse_reserved(self._policy, extras)
        return self._advance(action, state, extras)

    def collected(self, transitions: Sequence[Transition]) -> Collected:
        """These latest steps, with the episodes that have `finished`, which it empties."""
        fragment, figures = fragment_of(transitions, self._gamma), figures_of(self.finished)
        self.finished.clear()
        return Collected(fragment, fragment["valid"].tobytes().count(1), figures)

    def cut_off(self, env: int) -> Episode:
        """The episode that is under way there, as if it ended now."""
        return Episode(env, float(self.returns[env]), int(self.lengths[env]), None)

    def state_dict(self) -> dict[str, Any]:
        return {
            "begun": self._begun,
            "finished": [tuple(episode) for episode in self.finished],
            "returns": self.returns.tolist(),
            "lengths": self.lengths.tolist(),
            "memory": map_columns(np.copy, self._memory),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._begun, self._obs = state["begun"], None
        if self._begun:
            self.finished = [Episode(*episode) for episode in state["finished"]]
            self.returns, self.lengths = np.array(state["returns"], float), np.array(state["lengths"], np.int64)
            self._memory = to_arrays(state["memory"])

    def begin(self) -> None:
        envs, self._coordinator = self._envs, task.coordinator
        if self._begun and envs.obs is not None:
            self._obs = envs.obs
            return
        self._obs, self._memory = envs.reset(), self._initial_memory
        self.returns[:], self.lengths[:] = 0, 0
        self.restarted, self._begun = self._begun, True

    def _acts_as_built(self, exploration: Mapping[str, Any]) -> bool:
        """Whether a quicker way does just what the policy's `compute_actions` would."""
        return "params" not in exploration and is_built_in(self._policy, "compute_actions")

    def _advance(self, action: np.ndarray, state: Any, extras: dict[str, Any]) -> Transition:
        obs, step = self._obs, self._envs.advance(action)
        self._obs = step.obs
        self._coordinator.stepped(step.valid.tobytes().count(1))
        self.returns += step.reward
        self.lengths += step.valid
        if step.ended:
            self._end_episodes(step.ended)
        if self._memory:
            extras = {**extras, "state_in": self._memory["state"]}
            self._remember(Columns(state=state, prev_action=action, prev_reward=step.reward.astype(np.float32)))
        return Transition(obs, action, extras, step)

    def _end_episodes(self, ended: Mapping[int, bool | None]) -> None:
        for env, own_return in self._envs.take_own_returns().items():
            self.returns[env] = own_return
        envs = np.fromiter(ended, np.int64)
        fields = zip(ended, self.returns[envs].tolist(), self.lengths[envs].tolist(), ended.values(), repeat(None))
        self.finished += map(tuple.__new__, repeat(Episode), fields)  # `Episode(...)` would run Python for each
        self.returns[envs], self.lengths[envs] = 0, 0

    def _remember(self, memory: Columns) -> None:
        starting = self.lengths == 0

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
