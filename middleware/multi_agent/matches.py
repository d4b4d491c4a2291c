"""Collecting in games where some agents play by fixed weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from engine.data.columns import Columns, select
from engine.envs.agents import AgentEnvs
from engine.envs.multi_agent import Turn
from engine.errors import TreadleError, WiringError
from engine.runner.marks import Mark
from engine.runner.roles import Role
from engine.runner.stage import stage
from middleware.collect.agent_rollout import AgentRollout, Closed, Streams
from middleware.collect.collectors import StepCollector
from policies.core.built import BuiltPolicy
from policies.core.group import PolicyGroup


@stage(roles=[Role.COLLECTOR], writes=["trajectories"], adds=[Mark.COLLECTED, Mark.BY_POLICY, Mark.FRAGMENTS])
class MatchCollector(StepCollector, ABC):
    """The base of a `StepCollector` for several agents, some of whom are opponents with fixed weights.

    An opponent's rows have `valid` false, so nothing trains on them.
    """

    def __init__(self, cfg: Mapping[str, Any], policies: PolicyGroup, envs: AgentEnvs) -> None:
        if not isinstance(envs, AgentEnvs):
            raise WiringError(f"{type(self).__name__} needs several agents. Set env.type=pettingzoo, or take it out.")
        super().__init__(cfg, policies, envs)
        self.policies, self.envs = policies, envs

    @abstractmethod
    def opponent(self, env: int, agent: str) -> int | None:
        """The number of the opponent who plays this agent in this environment. None for the weights being trained."""

    @abstractmethod
    def weights_of(self, opponent: int) -> Mapping[str, Mapping[str, Tensor]]:
        """Each policy's `get_weights()`, by its name. They are cached, so a number must keep its weights."""

    def on_episode_end(self, env: int, returns: Mapping[str, float]) -> None:
        """Is given each agent's return before the next episode's first move, which is the time to change opponents."""

    @cached_property
    def _rollout(self) -> AgentRollout:
        return _MatchRollout(self)


class _MixedStreams(Streams):
    """One policy's agents, of whom some are opponents."""

    def __init__(self, name: str, policy: BuiltPolicy, match: MatchCollector) -> None:
        super().__init__(policy, match.envs)
        self._name, self._match = name, match
        self._params = lru_cache(self.count)(self._on_device)  # no more opponents can be playing

    def opponent(self, stream: int) -> int | None:
        env, place = divmod(stream, len(self.agents))
        return self._match.opponent(env, self.agents[place])

    def act(self, turns: Mapping[int, Turn], explore: bool, exploration: Mapping[str, Any]) -> np.ndarray:
        by_player: dict[int | None, dict[int, Turn]] = {}
        for stream, turn in turns.items():
            by_player.setdefault(self.opponent(stream), {})[stream] = turn
        actions: dict[int, np.ndarray] = {}
        for opponent, own in sorted(by_player.items(), key=lambda each: (each[0] is not None, each[0])):
            fixed: dict[str, Columns] = {} if opponent is None else {"params": self._params(opponent)}
            actions.update(zip(own, super().act(own, explore, {**exploration, **fixed}), strict=True))
        return np.array([actions[stream] for stream in turns])

    def _on_device(self, opponent: int) -> Columns:
        given = self._match.weights_of(opponent)
        weights = given.get(self._name) if isinstance(given, Mapping) else None
        # A missing weight would be filled in by the one that is being trained.
        if not isinstance(weights, Mapping) or not weights.keys() >= self.policy.model.state_dict().keys():
            raise TreadleError(
                f"{type(self._match).__name__}.weights_of({opponent}) lacks weights of the policy '{self._name}'. "
                "Return {name: policy.get_weights() for name, policy in self.policies.items()}, as it was at some time."
            )
        return self.policy.on_device(weights)


class _MatchRollout(AgentRollout):
    def __init__(self, match: MatchCollector) -> None:
        super().__init__(match.policies, match.envs)
        self._mixed = {name: _MixedStreams(name, policy, match) for name, policy in match.policies.items()}
        self._streams, self._match = dict(self._mixed), match

    def step(self, explore: bool, exploration: Mapping[str, Any]) -> dict[str, Closed]:
        before, closed = len(self.finished), {}
        for name, (streams, rows) in super().step(explore, exploration).items():
            if (learns := np.array([self._mixed[name].opponent(each) is None for each in streams.tolist()])).any():
                closed[name] = streams[learns], select(rows, learns)
        for episode in self.finished[before:]:
            self._match.on_episode_end(episode.env, episode.by_agent or {})
        return closed
