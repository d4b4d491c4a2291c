"""The two-step game (Rashid 2018). The first agent's first action chooses which game the two of them then play.

Action 0 leads to one that pays 7 whatever they do. Action 1 leads to one that pays [[0, 1], [1, 8]] for their actions.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

_START, _SAFE, _RISKY = range(3)
_PAYOFFS = {_START: ((0, 0), (0, 0)), _SAFE: ((7, 7), (7, 7)), _RISKY: ((0, 1), (1, 8))}


class TwoStep(ParallelEnv):
    """An agent sees the state, and which agent it is."""

    def __init__(self) -> None:
        self.metadata, self.render_mode = {"name": "two_step"}, None
        self.possible_agents = ["agent_0", "agent_1"]
        self._seen, self._actions = spaces.MultiDiscrete([3, 2]), spaces.Discrete(2)

    def observation_space(self, agent: str) -> spaces.Space:
        return self._seen

    def action_space(self, agent: str) -> spaces.Space:
        return self._actions

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.agents, self._state = list(self.possible_agents), _START
        return self._observe()

    def step(self, actions: dict[str, int]) -> tuple[Any, ...]:
        first, second = (actions[agent] for agent in self.agents)
        rewards, is_over = (
            dict.fromkeys(self.agents, float(_PAYOFFS[self._state][first][second])),
            self._state != _START,
        )
        if is_over:
            self.agents = []
        else:
            self._state = _RISKY if first else _SAFE
        observations, infos = self._observe()
        return observations, rewards, dict.fromkeys(rewards, is_over), dict.fromkeys(rewards, False), infos

    def _observe(self) -> tuple[Any, Any]:
        seen = {agent: np.array([self._state, index]) for index, agent in enumerate(self.possible_agents)}
        return seen, {agent: {} for agent in seen}


parallel_env = TwoStep
