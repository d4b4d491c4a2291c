"""Self-play against a pool of past policies (Bansal 2018), so that a policy keeps what beat its earlier opponents."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine import Columns, ConfigError, Context, Count, Fraction, Mark, Role, select, stage, task
from engine.envs.agents import AgentEnvs
from engine.envs.multi_agent import Turn
from middleware.collect.agent_rollout import AgentRollout, Closed, _Streams
from middleware.collect.collectors import StepCollector
from policies import BuiltPolicy, PolicyGroup

_PRESENT = -1  # in place of a snapshot's number: the weights that are being trained
Snapshot = dict[str, dict[str, Tensor]]  # each policy's weights


class _Pool:
    """The snapshots, by the env_step of their taking, and the one that plays each agent in each environment."""

    def __init__(self, envs: AgentEnvs, sides: Sequence[Sequence[str]], size: int, past_share: float) -> None:
        self.snapshots: dict[int, Snapshot] = {}
        self.players = {agent: np.full(envs.num_envs, _PRESENT) for agent in envs.spaces}
        self._sides, self._size, self._past_share, self._rng = sides, size, past_share, task.rng("self-play")

    @property
    def members(self) -> list[int]:
        return sorted(self.snapshots)[-self._size :]

    def add(self, env_step: int, snapshot: Snapshot) -> None:
        """An older one is dropped once it has finished its episodes."""
        self.snapshots[env_step] = snapshot
        kept = set(self.members).union(*(each.tolist() for each in self.players.values()))
        self.snapshots = {number: each for number, each in self.snapshots.items() if number in kept}

    def draw_players(self, env: int) -> None:
        opponent = self._rng.choice(self.members) if self._rng.random() < self._past_share else _PRESENT
        learning = self._sides[int(self._rng.integers(len(self._sides)))]
        for agent, players in self.players.items():
            players[env] = _PRESENT if agent in learning else opponent

    def players_of(self, agents: Sequence[str]) -> np.ndarray:
        """By stream."""
        return np.stack([self.players[agent] for agent in agents], 1).ravel()

    def state_dict(self) -> dict[str, Any]:
        players = {agent: each.tolist() for agent, each in self.players.items()}
        return {"snapshots": dict(self.snapshots), "players": players, "rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.snapshots = {
            number: {name: {key: torch.as_tensor(w).clone() for key, w in own.items()} for name, own in each.items()}
            for number, each in state["snapshots"].items()
        }
        self.players = {agent: np.array(each) for agent, each in state["players"].items()}
        self._rng.bit_generator.state = state["rng"]


class _MixedStreams(_Streams):
    """One policy's agents, of whom some act by its past weights."""

    def __init__(self, name: str, policy: BuiltPolicy, envs: AgentEnvs, pool: _Pool) -> None:
        super().__init__(policy, envs)
        self._name, self._pool = name, pool
        self._weights_of = lru_cache(envs.num_envs)(self._on_device)  # no more can be playing

    def act(self, turns: Mapping[int, Turn], explore: bool, exploration: Mapping[str, Any]) -> np.ndarray:
        players, actions = self._pool.players_of(self.agents), dict[int, np.ndarray]()
        for player in np.unique(players[list(turns)]).tolist():
            own = {stream: turn for stream, turn in turns.items() if players[stream] == player}
            past = {} if player == _PRESENT else {"params": self._weights_of(player)}
            actions.update(zip(own, super().act(own, explore, {**exploration, **past}), strict=True))
        return np.array([actions[stream] for stream in turns])

    def _on_device(self, player: int) -> Columns:
        return self.policy.on_device(self._pool.snapshots[player][self._name])


class _PoolRollout(AgentRollout):
    def __init__(self, policies: PolicyGroup, envs: AgentEnvs, pool: _Pool) -> None:
        super().__init__(policies, envs)
        self._streams = {name: _MixedStreams(name, policy, envs, pool) for name, policy in policies.items()}
        self._pool = pool
        self.pool_returns: list[float] = []  # for the caller to empty

    def step(self, explore: bool, exploration: Mapping[str, Any]) -> dict[str, Closed]:
        """Gives only the rows of the present weights."""
        pool, before, closed = self._pool, len(self.finished), {}
        for name, (streams, rows) in super().step(explore, exploration).items():
            if (own := pool.players_of(self._streams[name].agents)[streams] == _PRESENT).any():
                closed[name] = streams[own], select(rows, own)
        for episode in self.finished[before:]:
            returns = episode.by_agent or {}
            learning = [each for agent, each in returns.items() if pool.players[agent][episode.env] == _PRESENT]
            if 0 < len(learning) < len(returns):
                self.pool_returns.append(fmean(learning))
            pool.draw_players(episode.env)
        return closed


@stage(roles=[Role.COLLECTOR], writes=["trajectories"], adds=[Mark.COLLECTED, Mark.BY_POLICY, Mark.FRAGMENTS])
class SelfPlayCollector(StepCollector):
    """A `StepCollector` for several agents, in some of whose episodes one side meets past weights of the others.

    Args:
        every: The environment steps between two snapshots of the policies. The first is of the first weights.
        size: How many of the latest snapshots an opponent is drawn from, evenly.
        past_share: The share of episodes that have such an opponent. In the rest, all play by the present weights.
        sides: The agents of each side. By default a side is a policy's agents, or one agent if there is one policy.
    """

    def __init__(
        self,
        cfg: Mapping[str, Any],
        policies: PolicyGroup,
        envs: AgentEnvs,
        every: Count = 10_000,
        size: Count = 20,
        past_share: Fraction = 0.5,
        sides: list[list[str]] | None = None,
    ) -> None:
        super().__init__(cfg, policies, envs)
        self._policies, self._games, self._every = policies, envs, every
        self._pool = _Pool(envs, _checked_sides(policies, sides), size, past_share)

    def __call__(self, ctx: Context) -> None:
        if ctx.env_step // self._every > max(self._pool.snapshots, default=-1) // self._every:
            self._pool.add(ctx.env_step, {name: policy.get_weights() for name, policy in self._policies.items()})
        super().__call__(ctx)
        for value in self._rollout.pool_returns:
            ctx.log("collect/return_against_pool", value)
        self._rollout.pool_returns.clear()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "pool": self._pool.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._pool.load_state_dict(state["pool"])

    @cached_property
    def _rollout(self) -> _PoolRollout:
        return _PoolRollout(self._policies, self._games, self._pool)


def _checked_sides(policies: PolicyGroup, given: Sequence[Sequence[str]] | None) -> Sequence[Sequence[str]]:
    agents, teams = list(policies.spaces), [seat.agents for seat in policies.seats.values()]
    sides = given if given is not None else teams if len(teams) > 1 else [[agent] for agent in agents]
    if len(sides) < 2 or not all(sides) or sorted(agent for side in sides for agent in side) != sorted(agents):
        raise ConfigError(f"Self-play needs two sides or more, with each of {', '.join(agents)} in one. Got {sides}.")
    return sides
