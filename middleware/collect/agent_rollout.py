"""A group of policies acting in multi-agent environments, for collectors and the evaluator alike.

Each policy has a stream for each of its agents in each environment. A row is written at the step that closes its
move, which in a turn-based game is some steps after the action. Where a step closes none, `valid` is false.
"""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import create_empty_array

from engine.data.batch import to_arrays
from engine.data.columns import Columns, concatenate, map_columns, put, select, take
from engine.data.reserved import refuse_reserved
from engine.data.returns import discount_of
from engine.envs.agents import AgentEnvs
from engine.envs.make import Envs
from engine.envs.masks import MASK, has_mask
from engine.envs.multi_agent import Outcome, Turn
from engine.envs.spaces import SpaceReader
from engine.errors import ConfigError, TreadleError, WiringError, did_you_mean
from engine.runner.task import task
from middleware.collect.rollout import Collected, Episode, Rollout, figures_of, initial_memory
from middleware.collect.tensor_rollout import TensorRollout
from policies.core.built import BuiltPolicy
from policies.core.contract import Policy
from policies.core.group import PolicyGroup
from policies.multi_agent.settings import models_others

_VISIBLE = "visible_agents"
Closed = tuple[np.ndarray, Columns]  # streams, and a row for each


class Streams:
    """One policy's agents: their memory, and the moves that they have opened."""

    def __init__(self, policy: BuiltPolicy, envs: AgentEnvs) -> None:
        assert policy.seat is not None
        self.policy, self.agents = policy, policy.seat.agents
        self.count = envs.num_envs * len(self.agents)
        self.open: Any = None
        self._everyone = list(envs.spaces) if models_others(policy) else None
        self._most_turns = envs.num_envs if envs.turn_based else self.count
        self._initial = initial_memory(policy, policy.action_space, self.count)
        self.memory = map_columns(np.copy, self._initial)

    def act(self, turns: Mapping[int, Turn], explore: bool, exploration: Mapping[str, Any]) -> np.ndarray:
        streams = np.fromiter(turns, np.int64)
        # Always one batch size, since the fast way of acting is fixed to its shapes.
        padded = np.arange(self._most_turns) % len(streams)
        obs = take(concatenate([turn.obs for turn in turns.values()]), padded)
        memory = take(self.memory, streams[padded])
        action, state, extras = self.policy.compute_actions(obs, **memory, explore=explore, **exploration)
        refuse_reserved(self.policy, extras)
        rows, own = Columns(obs=obs, action=action, **extras), slice(len(streams))
        if memory:
            rows["state_in"] = memory["state"]
            put(self.memory, streams, select({**memory, "state": state, "prev_action": action}, own))
        rows = select(rows, own)
        if self._everyone is not None:
            rows["visible"] = np.array([_visible(turn.info, self._everyone) for turn in turns.values()])
        if self.open is None:
            self.open = _zeros_like(rows, self.count)
        put(self.open, streams, rows)
        return np.array(rows["action"])

    def close(self, outcomes: Mapping[int, Outcome]) -> Closed:
        streams = np.fromiter(outcomes, np.int64)
        next_obs, rewards, terminations, truncations = zip(*outcomes.values(), strict=True)
        rows = take(self.open, streams)
        rows.update(next_obs=concatenate(next_obs), reward=np.array(rewards, np.float32))
        rows.update(terminated=np.array(terminations), truncated=np.array(truncations))
        if self.memory:
            self.memory["prev_reward"][streams] = rewards
            self.forget(streams[rows["terminated"] | rows["truncated"]])
        return streams, rows

    def forget(self, streams: np.ndarray) -> None:
        put(self.memory, streams, take(self._initial, streams))

    def fragment(self, steps: Sequence[Closed | None], exploration: Mapping[str, float]) -> Columns:
        if self.open is None:  # none of its agents has joined yet, but fragments must all have the same columns
            self.act({0: Turn(self._blank_observation(), {})}, True, exploration)
            self.forget(np.array([0]))
        flags = np.zeros(1, bool)
        blank = Columns(self.open, next_obs=self.open["obs"], terminated=flags, truncated=flags)
        fragment = _zeros_like(Columns(blank, reward=np.zeros(1, np.float32)), len(steps), self.count)
        valid = np.zeros((len(steps), self.count), bool)
        if closed := [(np.full_like(step[0], time), *step) for time, step in enumerate(steps) if step is not None]:
            time, stream, rows = map(concatenate, zip(*closed, strict=True))
            put(fragment, (time, stream), rows)
            valid[time, stream] = True
        gamma = fragment.get("gamma", self.policy.cfg.discount_factor)
        return Columns(fragment, valid=valid, discount=discount_of(fragment["terminated"], gamma))

    def _blank_observation(self) -> Any:
        space = self.policy.observation_space
        obs = SpaceReader(space).batch(create_empty_array(space, 1))
        if has_mask(space):
            obs[MASK][:] = 1
        return obs


def _visible(info: Mapping[str, Any], everyone: list[str]) -> list[bool]:
    given = everyone if info.get(_VISIBLE) is None else info[_VISIBLE]
    seen = set(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else None
    if seen is None or not seen.issubset(everyone):
        raise ConfigError(f"info['{_VISIBLE}'] is {given!r}. It should list names among {', '.join(everyone)}.")
    return [agent in seen for agent in everyone]


def _zeros_like(rows: Columns, *layout: int) -> Columns:
    return map_columns(lambda column: np.zeros((*layout, *column.shape[1:]), column.dtype), rows)


class AgentRollout:
    """`Rollout` for several agents. An episode's return is the mean over the agents that took part in it."""

    def __init__(self, policies: PolicyGroup, envs: AgentEnvs) -> None:
        self.finished: list[Episode] = []  # for the caller to empty
        self.lengths = [0] * envs.num_envs
        self.restarted = False
        self._envs, self._coordinator = envs, task.coordinator
        self._streams = {name: Streams(policy, envs) for name, policy in policies.items()}
        self._places = {
            agent: (name, len(seat.agents), place)
            for name, seat in policies.seats.items()
            for place, agent in enumerate(seat.agents)
        }
        self._begun = self._stepping = False
        self._exploration: Mapping[str, Any] = {}

    def step(self, explore: bool, exploration: Mapping[str, Any]) -> dict[str, Closed]:
        """One step of each environment. Returns the rows that it closed, by policy."""
        if not self._stepping:
            self.begin()
        games, self._exploration = self._envs.games, exploration
        actions: list[dict[str, np.ndarray]] = [{} for _ in games]
        for name, turns in self._by_policy([game.turns for game in games]).items():
            streams = self._streams[name]
            for stream, action in zip(turns, streams.act(turns, explore, self._exploration_of(name)), strict=True):
                env, place = divmod(stream, len(streams.agents))
                actions[env][streams.agents[place]] = action
        outcomes = [game.step(chosen) for game, chosen in zip(games, actions, strict=True)]
        for index, game in enumerate(games):
            if not game.turns:
                self.finished.append(self.cut_off(index))
                game.reset()
            self.lengths[index] = game.steps
        self._coordinator.stepped(len(games))
        return {name: self._streams[name].close(each) for name, each in self._by_policy(outcomes).items()}

    def collect(self, steps: int, exploration: Mapping[str, Any]) -> Collected:
        return self.collected([self.step(True, exploration) for _ in range(steps)])

    def collected(self, steps: Sequence[Mapping[str, Closed]]) -> Collected:
        """By policy, the [T, envs * its agents] columns of these latest steps. Each policy has its own `gamma`."""
        fragments = self._fragments(steps)
        figures = {"agent_steps": [float(sum(each["valid"].sum() for each in fragments.values()))]}
        figures |= figures_of(self.finished)
        self.finished.clear()
        return Collected(fragments, len(steps) * self._envs.num_envs, figures)

    def _fragments(self, steps: Sequence[Mapping[str, Closed]]) -> Columns:
        known = {key.partition("/")[0] for key in self._exploration if "/" in key}
        if key := next((key for key in self._exploration if "/" not in key and key not in known), None):
            raise TreadleError(f"No policy has the exploration setting '{key}'.{did_you_mean(key, known)}")
        return Columns(
            {
                name: streams.fragment([step.get(name) for step in steps], self._exploration_of(name))
                for name, streams in self._streams.items()
            }
        )

    def cut_off(self, env: int) -> Episode:
        """The episode that is under way there, as if it ended now."""
        game = self._envs.games[env]
        return Episode(env, fmean(game.returns.values()), game.steps, None, dict(game.returns))

    def state_dict(self) -> dict[str, Any]:
        streams = {
            name: map_columns(np.copy, {"memory": each.memory, "open": each.open or {}})
            for name, each in self._streams.items()
        }
        return {"begun": self._begun, "streams": streams}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._begun, self._stepping = state["begun"], False
        for name, streams in self._streams.items():
            saved = map_columns(np.copy, to_arrays(state["streams"][name]))
            streams.memory, streams.open = saved["memory"], saved["open"] or None

    def begin(self) -> None:
        self._stepping, self._coordinator = True, task.coordinator
        if self._begun and self._envs.under_way:
            return
        self._envs.reset()
        for streams in self._streams.values():
            streams.forget(np.arange(streams.count))
        self.restarted, self._begun = self._begun, True

    def _by_policy(self, by_env: Sequence[Mapping[str, Any]]) -> dict[str, dict[int, Any]]:
        """What each environment has by agent, as each policy has it by stream."""
        grouped: dict[str, dict[int, Any]] = {}
        for env, by_agent in enumerate(by_env):
            for agent, value in by_agent.items():
                name, agents, place = self._places[agent]
                grouped.setdefault(name, {})[env * agents + place] = value
        return grouped

    def _exploration_of(self, name: str) -> dict[str, float]:
        """`epsilon/POLICY` is for one policy, and a plain `epsilon` takes its place in all that have one."""
        given = self._exploration
        own = [key.partition("/")[0] for key in given if key.partition("/")[2] == name]
        return {key: given.get(key, given[f"{key}/{name}"]) for key in own}


def rollout_of(policy: Policy | PolicyGroup, envs: Envs | AgentEnvs, gamma: float = 1.0) -> Any:
    """`gamma` is for the column `discount`. In a group, each policy has its own."""
    if isinstance(policy, PolicyGroup) and isinstance(envs, AgentEnvs):
        return AgentRollout(policy, envs)
    if isinstance(policy, PolicyGroup) or isinstance(envs, AgentEnvs):
        raise WiringError("A PolicyGroup acts in make_agent_envs(cfg), and a single policy in make_envs(cfg).")
    may_give_tensors = isinstance(policy, BuiltPolicy) and isinstance(envs.example, VectorEnv)
    return (TensorRollout if may_give_tensors else Rollout)(policy, envs, gamma)
