"""A tragedy of the commons, after Harvest (Hughes 2018): apples grow back only beside other apples.

Agents walk a square grid, and are paid 1 for each apple that they step on. If they strip it, it stays bare.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

_MOVES = np.array([(0, 0), (-1, 0), (0, 1), (1, 0), (0, -1)])  # stay, up, right, down, left
_APPLES, _AGENTS, _WALLS = range(3)


class Commons(ParallelEnv):
    """An agent sees apples, agents and walls up to `view` cells away, as three flattened squares.

    An empty cell grows an apple with the chance `regrowth` for each apple among the eight cells around it.
    """

    def __init__(self, agents: int = 3, size: int = 7, view: int = 2, regrowth: float = 0.01, steps: int = 100) -> None:
        if not (0 < agents < size * size and view >= 1 and 0 <= regrowth <= 1 and steps >= 1):
            raise ValueError("it needs agents from 1 to under size², view and steps of 1 or more, regrowth from 0 to 1")
        self.metadata, self.render_mode = {"name": "commons"}, None
        self.possible_agents = [f"agent_{index}" for index in range(agents)]
        self._size, self._view, self._regrowth, self._limit = size, view, regrowth, steps
        self._seen = spaces.Box(0, 1, (3 * (2 * view + 1) ** 2,), np.float32)
        self._moves = spaces.Discrete(len(_MOVES))
        self._rng = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Space:
        return self._seen

    def action_space(self, agent: str) -> spaces.Space:
        return self._moves

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.agents, self._steps, size = list(self.possible_agents), 0, self._size
        self.places = np.stack(np.divmod(self._rng.choice(size * size, len(self.agents), replace=False), size), 1)
        self.apples = self._rng.random((size, size)) < 0.4
        self.apples[tuple(self.places.T)] = False
        return self._observe()

    def step(self, actions: dict[str, int]) -> tuple[Any, ...]:
        rewards = dict.fromkeys(self.agents, 0.0)
        for index in self._rng.permutation(len(self.agents)):  # so that none always gets there first
            agent = self.agents[index]
            row, column = place = self.places[index] + _MOVES[actions[agent]]
            if 0 <= row < self._size and 0 <= column < self._size and not (self.places == place).all(1).any():
                rewards[agent], self.places[index] = float(self.apples[row, column]), place
                self.apples[row, column] = False
        self._grow()
        self._steps += 1
        (observations, infos), over = self._observe(), self._steps >= self._limit
        self.agents = [] if over else self.agents
        return observations, rewards, dict.fromkeys(rewards, False), dict.fromkeys(rewards, over), infos

    def _grow(self) -> None:
        padded = np.zeros((self._size + 2, self._size + 2))
        padded[1:-1, 1:-1] = self.apples
        rows = padded[:-2] + padded[1:-1] + padded[2:]
        self.apples |= self._rng.random(self.apples.shape) < self._regrowth * (
            rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
        )
        self.apples[tuple(self.places.T)] = False

    def _observe(self) -> tuple[Any, Any]:
        view, side = self._view, 2 * self._view + 1
        world = np.zeros((3, self._size + 2 * view, self._size + 2 * view), np.float32)
        world[_WALLS] = 1
        inside = world[:, view:-view, view:-view]
        inside[_APPLES], inside[_WALLS] = self.apples, 0
        inside[_AGENTS][tuple(self.places.T)] = 1
        near = (abs(self.places[:, None] - self.places).max(2) <= view).tolist()
        observations, infos = {}, {}
        for agent, (row, column), seen in zip(self.agents, self.places.tolist(), near, strict=True):
            observations[agent] = world[:, row : row + side, column : column + side].flatten()
            visible = [other for other, close in zip(self.agents, seen, strict=True) if close and other != agent]
            infos[agent] = {"visible_agents": visible}
        return observations, infos


parallel_env = Commons
