"""A policy's place among several agents, and its view of what the others did."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from engine.data.batch import to_tensors
from engine.data.columns import Columns, map_columns, select
from engine.envs.multi_agent import AgentSpaces
from engine.errors import ConfigError

if TYPE_CHECKING:
    from policies.core.built import BuiltPolicy

_JOINED = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "valid")


class AgentAssignment(NamedTuple):
    name: str  # the policy's
    agents: tuple[str, ...]  # those that follow it
    spaces: Mapping[str, AgentSpaces]  # every agent's, in the environment's order
    turn_based: bool

    @property
    def others(self) -> dict[str, AgentSpaces]:
        """The agents that one of this policy's may meet."""
        return {name: spaces for name, spaces in self.spaces.items() if self.agents != (name,)}


def seat_of(policy: BuiltPolicy) -> AgentAssignment:
    """For a policy that reads the other agents' rows. It is an error if there are none."""
    name, seat = type(policy).__name__, policy.seat
    if seat is None or not seat.others:
        raise ConfigError(f"{name} needs several agents. Set env.type=pettingzoo, and env.id to such an environment.")
    if seat.turn_based:
        raise ConfigError(f"{name} needs agents that act at once, and these take turns. Use a parallel_env, or ppo.")
    return seat


class OtherAgents(Mapping[str, Columns]):
    """By name, each other agent's rows from the same environment and step as a batch's own rows.

    `valid` is false where that agent was absent, or is the row's own. Nothing is joined until it is read.

    Args:
        fragments: Every policy's [T, envs * its agents] columns.
        seats: Every policy's seat, and `own` that of the batch.
        time, stream: Where each of the batch's rows lies in its policy's fragment.
    """

    def __init__(
        self,
        fragments: Mapping[str, Columns],
        seats: Mapping[str, AgentAssignment],
        own: AgentAssignment,
        time: np.ndarray,
        stream: np.ndarray,
        device: Any = "cpu",
    ) -> None:
        self._fragments, self._seats, self._own, self._device = fragments, seats, own, device
        self._time, self._stream = time, stream
        self._names = [] if own.turn_based else list(own.others)

    def rows(self, index: slice, device: torch.device) -> OtherAgents:
        return OtherAgents(self._fragments, self._seats, self._own, self._time[index], self._stream[index], device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, agent: str) -> Columns:
        if agent not in self._names:
            raise KeyError(agent)
        seat = next(seat for seat in self._seats.values() if agent in seat.agents)
        env, place = np.divmod(self._stream, len(self._own.agents))
        streams = env * len(seat.agents) + seat.agents.index(agent)
        rows = select({name: self._fragments[seat.name][name] for name in _JOINED}, (self._time, streams))
        if seat.name == self._own.name:
            rows["valid"] &= place != seat.agents.index(agent)
        return map_columns(lambda column: column.to(self._device), to_tensors(rows))
