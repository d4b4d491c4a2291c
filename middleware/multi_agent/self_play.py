"""Self-play against a pool of past policies (Bansal 2018), so that a policy keeps what beat its earlier opponents."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from engine import AgentEnvs, ConfigError, Context, Count, Fraction, task
from middleware import MatchCollector
from policies import PolicyGroup

Snapshot = dict[str, dict[str, Tensor]]  # each policy's weights


class SelfPlayCollector(MatchCollector):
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
        self._every, self._size, self._past_share = every, size, past_share
        self._sides, self._rng = _checked_sides(policies, sides), task.rng("self-play")
        self._snapshots: dict[int, Snapshot] = {}  # by the env_step of their taking
        self._opponents: list[dict[str, int]] = [{} for _ in range(envs.num_envs)]  # the snapshots that play agents
        self._returns: list[float] = []

    def __call__(self, ctx: Context) -> None:
        if ctx.env_step // self._every > max(self._snapshots, default=-1) // self._every:
            self._take_snapshot(ctx.env_step)
        super().__call__(ctx)
        for value in self._returns:
            ctx.log("collect/return_against_pool", value)
        self._returns.clear()

    def opponent(self, env: int, agent: str) -> int | None:
        return self._opponents[env].get(agent)

    def weights_of(self, opponent: int) -> Snapshot:
        return self._snapshots[opponent]

    def on_episode_end(self, env: int, returns: Mapping[str, float]) -> None:
        learners = [each for agent, each in returns.items() if agent not in self._opponents[env]]
        if 0 < len(learners) < len(returns):
            self._returns.append(fmean(learners))
        past = int(self._rng.choice(self._pool())) if self._rng.random() < self._past_share else None
        learning = self._sides[int(self._rng.integers(len(self._sides)))]
        others = [agent for agent in self.envs.spaces if agent not in learning]
        self._opponents[env] = {} if past is None else dict.fromkeys(others, past)

    def state_dict(self) -> dict[str, Any]:
        own = {"snapshots": dict(self._snapshots), "opponents": list(self._opponents)}
        return {**super().state_dict(), **own, "rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._snapshots = {
            number: {name: {key: torch.as_tensor(w).clone() for key, w in own.items()} for name, own in each.items()}
            for number, each in state["snapshots"].items()
        }
        self._opponents = [dict(each) for each in state["opponents"]]
        self._rng.bit_generator.state = state["rng"]

    def _pool(self) -> list[int]:
        return sorted(self._snapshots)[-self._size :]

    def _take_snapshot(self, env_step: int) -> None:
        """An older one is dropped once it has finished its episodes."""
        self._snapshots[env_step] = {name: policy.get_weights() for name, policy in self.policies.items()}
        kept = set(self._pool()).union(*(each.values() for each in self._opponents))
        self._snapshots = {number: each for number, each in self._snapshots.items() if number in kept}


def _checked_sides(policies: PolicyGroup, given: Sequence[Sequence[str]] | None) -> Sequence[Sequence[str]]:
    agents, teams = list(policies.spaces), [seat.agents for seat in policies.seats.values()]
    sides = given if given is not None else teams if len(teams) > 1 else [[agent] for agent in agents]
    if len(sides) < 2 or not all(sides) or sorted(agent for side in sides for agent in side) != sorted(agents):
        raise ConfigError(f"Self-play needs two sides or more, with each of {', '.join(agents)} in one. Got {sides}.")
    return sides
