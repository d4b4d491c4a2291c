"""A wrapper that lets agents who share a policy act differently on the same sight."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

from engine.errors import ConfigError

_KEY = "agent_id"


class AgentID(BaseParallelWrapper):
    """Each observation gains the key `agent_id`. One that is not a Dict goes under `observation`."""

    def __init__(self, env: ParallelEnv) -> None:
        if not isinstance(env, ParallelEnv):
            raise ConfigError("with_agent_id wraps a parallel_env, whose agents act at once.")
        super().__init__(env)
        self._ids = {agent: index for index, agent in enumerate(env.possible_agents)}
        self._spaces = {}
        for agent in self._ids:
            own = env.observation_space(agent)
            parts = dict(own.spaces) if isinstance(own, spaces.Dict) else {"observation": own}
            if _KEY in parts:
                raise ConfigError(f"{agent}'s observations already have an {_KEY}.")
            self._spaces[agent] = spaces.Dict({**parts, _KEY: spaces.Discrete(len(self._ids))})

    def observation_space(self, agent: Any) -> spaces.Space:
        return self._spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        observations, infos = self.env.reset(seed=seed, options=options)
        return self._with_ids(observations), infos

    def step(self, actions: dict[Any, Any]) -> Any:
        observations, *rest = self.env.step(actions)
        return self._with_ids(observations), *rest

    def _with_ids(self, observations: Mapping[Any, Any]) -> dict[Any, Any]:
        return {
            agent: {**(obs if isinstance(obs, Mapping) else {"observation": obs}), _KEY: self._ids[agent]}
            for agent, obs in observations.items()
            if agent in self._ids and obs is not None
        }
