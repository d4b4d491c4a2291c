"""A team gathers food on a grid, after level-based foraging (Albrecht 2013). Everyone is paid for what anyone gathers.

A food is gathered once as many agents as its level stand on its cell, and pays its share of all the food's levels.
So a whole episode returns at most 1.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from engine.errors import ConfigError

_MOVES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])


class Foraging(ParallelEnv):
    """An agent sees where the two nearest foods lie from itself, with their levels, and where the nearest agent is."""

    def __init__(self, agents: int = 6, foods: int = 12, size: int = 9, max_level: int = 2, steps: int = 12) -> None:
        if min(agents, foods) < 2 or agents + foods > size**2 or not 1 <= max_level <= agents:
            raise ConfigError("It needs two agents and two foods or more, a cell for each, and max_level <= agents.")
        self.metadata, self.render_mode = {"name": "foraging"}, None
        self.possible_agents = [f"agent_{index}" for index in range(agents)]
        self._foods, self._size, self._max_level, self._limit = foods, size, max_level, steps
        self._others = (np.arange(agents)[:, None] + np.arange(1, agents)) % agents
        self._seen = spaces.Box(-size, size, (8,), np.float32)
        self._actions, self._rng = spaces.Discrete(len(_MOVES)), np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Space:
        return self._seen

    def action_space(self, agent: str) -> spaces.Space:
        return self._actions

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.agents, self._steps = list(self.possible_agents), 0
        cells = self._rng.permutation(self._size**2)[: len(self.agents) + self._foods]
        self.food, self.places = np.split(np.stack(np.divmod(cells, self._size), 1), [self._foods])
        self.levels = self._rng.integers(1, self._max_level + 1, self._foods)  # 0 once it is gathered
        self._total = self.levels.sum()
        return self._observe()

    def step(self, actions: dict[str, int]) -> tuple[Any, ...]:
        self._steps += 1
        self.places = (self.places + _MOVES[[actions[agent] for agent in self.agents]]).clip(0, self._size - 1)
        gathered = (self.places[:, None] == self.food).all(2).sum(0) >= self.levels
        reward = float(self.levels[gathered].sum() / self._total)
        self.levels[gathered] = 0
        terminated = not self.levels.any()
        truncated = self._steps >= self._limit and not terminated
        observations, infos = self._observe()
        self.agents = [] if terminated or truncated else self.agents
        return observations, *(dict.fromkeys(infos, each) for each in (reward, terminated, truncated)), infos

    def _observe(self) -> tuple[Any, Any]:
        own = np.arange(len(self.places))[:, None]
        food, others = self.food - self.places[:, None], self.places[self._others] - self.places[:, None]
        nearest = np.where(self.levels > 0, abs(food).sum(2), np.inf).argsort(1, kind="stable")[:, :2]
        levels = self.levels[nearest]
        food = food[own, nearest] * (levels > 0)[..., None]
        partner = others[own[:, 0], abs(others).sum(2).argmin(1)]
        seen = np.concatenate([food.reshape(-1, 4), levels, partner], 1, dtype=np.float32) / 2
        return dict(zip(self.agents, seen, strict=True)), {agent: {} for agent in self.agents}


parallel_env = Foraging
