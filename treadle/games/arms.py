"""One pull for each agent: its own arm pays it 1, the last arm pays anyone 0.6, and the rest pay nothing.

Alone, each does best on its own arm. Of the policies that they could have in common, the last arm pays most.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

_COMMON_REWARD = 0.6


class Arms(ParallelEnv):
    def __init__(self, agents: int = 4) -> None:
        self.metadata, self.render_mode = {"name": "arms"}, None
        self.possible_agents = [f"agent_{index}" for index in range(agents)]
        self._seen, self._arms = spaces.Box(0, 1, (1,), np.float32), spaces.Discrete(agents + 1)

    def observation_space(self, agent: str) -> spaces.Space:
        return self._seen

    def action_space(self, agent: str) -> spaces.Space:
        return self._arms

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.agents = list(self.possible_agents)
        return self._observe()

    def step(self, actions: dict[str, int]) -> tuple[Any, ...]:
        rewards = {
            agent: _COMMON_REWARD if actions[agent] == len(self.possible_agents) else float(actions[agent] == own)
            for own, agent in enumerate(self.possible_agents)
        }
        (observations, infos), self.agents = self._observe(), []
        return observations, rewards, dict.fromkeys(rewards, True), dict.fromkeys(rewards, False), infos

    def _observe(self) -> tuple[Any, Any]:
        return {agent: np.zeros(1, np.float32) for agent in self.agents}, {agent: {} for agent in self.agents}


parallel_env = Arms
