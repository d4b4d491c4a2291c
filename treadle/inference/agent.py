"""A trained policy, acting outside a run."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from engine.config.env_settings import FramePadding
from engine.envs.carried import Moments, freeze_moments, moments_fit
from engine.envs.categories import CategoryCheck
from engine.envs.finite import is_finite
from engine.envs.frames import first_frames, frame_space, next_frames
from engine.envs.layers import chains_of
from engine.envs.masks import MASK, flat_mask, has_mask, with_mask
from engine.envs.spaces import SpaceReader, each_env_action
from engine.errors import NonFiniteError, TreadleError, did_you_mean
from engine.precision import float32_by_default
from middleware.collect.rollout import initial_memory
from policies.core.built import BuiltPolicy
from policies.core.group import PolicyGroup

Env = TypeVar("Env")


def refuse_name(agent: Any) -> None:
    if agent is not None:
        raise TreadleError(f"This run has one agent, so leave out agent={agent!r}.")


class Agent:
    """Acts on one observation at a time, in the environment's own spaces. It stacks frames itself."""

    _statistics: Sequence[Moments] = ()  # of the wrappers that normalised its observations in training

    def __init__(self, policy: BuiltPolicy, frame_stack: int = 1, frame_padding: FramePadding = "first") -> None:
        self.policy, self.action_space = policy, policy.action_space
        self.observation_space = policy.observation_space if frame_stack == 1 else frame_space(policy.observation_space)
        self.frame_stack, self.frame_padding = frame_stack, frame_padding
        self._reader = SpaceReader(self.observation_space)
        self._check_categories = CategoryCheck(self.observation_space)
        self.reset()

    @float32_by_default()
    def reset(self) -> None:
        """Call at the start of each episode: it clears the stacked frames, and a recurrent policy's memory."""
        self._memory = initial_memory(self.policy, self.action_space, 1)
        self._stack: Any = None

    @float32_by_default()
    def act(self, obs: Any, deterministic: bool = True, *, action_mask: Any = None, agent: Any = None) -> Any:
        """`action_mask` is for an environment that gives its mask in `info`, and `agent` for one with several."""
        refuse_name(agent)
        seen = self._reader.one(self._masked(obs, action_mask))
        self._check_categories(seen)
        if not is_finite(seen):
            raise NonFiniteError(f"The observation holds a NaN or an infinity: {reprlib.repr(obs)}")
        if self._stack is not None:
            seen = self._stack = next_frames(self._stack, seen)
        elif self.frame_stack > 1:
            seen = self._stack = first_frames(seen, self.frame_stack, self.frame_padding)
        actions, state, _ = self.policy.compute_actions(seen, **self._memory, explore=not deterministic)
        if self._memory:
            self._memory.update(state=state, prev_action=actions)
        return each_env_action(self.action_space, actions)[0]

    def restore_statistics(self, env: Env) -> Env:
        """Give the wrappers of `env` that normalise observations their statistics from training, and freeze them."""
        if not self._statistics:
            raise TreadleError("This run saved no wrapper's running statistics, so there are none to restore.")
        if not moments_fit(chains_of(env)[0], self._statistics):
            raise TreadleError(f"{env} does not normalise its observations as in training. Give it the same wrappers.")
        for chain in chains_of(env):
            freeze_moments(chain, self._statistics)
        return env

    def _masked(self, obs: Any, mask: Any) -> Any:
        if not has_mask(self.observation_space):
            if mask is not None:
                raise TreadleError("This agent was trained without action masks, so it cannot obey one. Leave it out.")
            return obs
        if mask is not None:
            return with_mask(obs, flat_mask(mask), isinstance(obs, Mapping))
        if not (isinstance(obs, Mapping) and MASK in obs):
            raise TreadleError(f"This agent was trained with action masks. Call act(obs, {MASK}=info['{MASK}']).")
        return obs


class Agents(Agent):
    """The agents of a multi-agent run. `agents` has each one by name, with its own spaces and memory."""

    def __init__(self, policies: PolicyGroup) -> None:
        self.policy = policies  # type: ignore[assignment]  # it has the members that saving and evaluating use
        followed = {agent: policies[name] for name, seat in policies.seats.items() for agent in seat.agents}
        self.agents = {agent: Agent(followed[agent]) for agent in policies.spaces}

    def reset(self) -> None:
        for each in self.agents.values():
            each.reset()

    def act(self, obs: Any, deterministic: bool = True, *, action_mask: Any = None, agent: Any = None) -> Any:
        if str(agent) not in self.agents:
            problem = "This run has several agents." if agent is None else f"There is no agent '{agent}'."
            hint = "" if agent is None else did_you_mean(str(agent), self.agents)
            raise TreadleError(f"{problem}{hint} Call act(obs, agent=NAME) with one of {', '.join(self.agents)}.")
        return self.agents[str(agent)].act(obs, deterministic, action_mask=action_mask)
