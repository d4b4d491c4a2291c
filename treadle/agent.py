"""A trained policy, acting outside a run."""

from typing import Any

from engine.envs.spaces import SpaceReader, each_env_action
from middleware.rollout import initial_memory


class Agent:
    """Acts on one observation at a time, in the environment's own spaces."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.observation_space, self.action_space = policy.observation_space, policy.action_space
        self._reader = SpaceReader(policy.observation_space)
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode: it clears a recurrent policy's memory."""
        self._memory = initial_memory(self.policy, self.action_space, 1)

    def act(self, obs: Any, deterministic: bool = True) -> Any:
        actions, state, _ = self.policy.compute_actions(
            self._reader.one(obs), **self._memory, explore=not deterministic
        )
        if self._memory:
            self._memory.update(state=state, prev_action=actions)
        return each_env_action(self.action_space, actions)[0]
