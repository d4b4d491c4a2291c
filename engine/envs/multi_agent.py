"""One PettingZoo environment, parallel or turn-based, as moves that agents open by acting and that outcomes close."""

import hashlib
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from engine.data.columns import leaves
from engine.envs.categories import CategoryCheck
from engine.envs.checks import as_number
from engine.envs.finite import LARGEST_REWARD, is_finite
from engine.envs.masks import MASK, UNUSED_MASK, checked_mask, has_mask, mask_size, masked_space, with_mask
from engine.envs.restore import LONGEST_LOG, global_generators
from engine.envs.spaces import SpaceReader, each_env_action
from engine.errors import ConfigError, NonFiniteError
from engine.notices import Notices
from engine.seeding import derive_seed


class AgentSpaces(NamedTuple):
    observation_space: Space
    action_space: Space


class Turn(NamedTuple):
    """What an agent is to act on."""

    obs: Any  # a batch of one
    info: Mapping[str, Any]


class Outcome(NamedTuple):
    """What came of an agent's action, known when it next has to act or its episode ends."""

    next_obs: Any  # a batch of one
    reward: float
    terminated: bool
    truncated: bool


class Observer:
    """Copies and checks one agent's observations, and with `masked` adds the action mask of its `info`.

    `notices` is told of a mask that cannot be obeyed.
    """

    def __init__(self, name: str, own: AgentSpaces, masked: bool = False, notices: Notices | None = None) -> None:
        space, self._name = own.observation_space, name
        self._notices = None if has_mask(space) else notices
        self._mask_size = mask_size(own.action_space) if masked and not has_mask(space) else None
        self._read, self._check_categories = SpaceReader(space).one, CategoryCheck(space)
        self._is_dict = isinstance(space, Mapping)
        self.spaces = own._replace(observation_space=masked_space(space, self._mask_size)) if self._mask_size else own

    def __call__(self, observation: Any, info: Mapping[str, Any], is_last: bool = False) -> Any:
        obs = self._read(observation)
        if not is_finite(obs):
            raise NonFiniteError(f"{self._name}'s observation is not finite: {reprlib.repr(observation)}. Fix that.")
        if not is_last:
            self._check_categories(obs)
        if self._mask_size is None:
            if self._notices is not None and info.get(MASK) is not None:
                self._notices.warn(UNUSED_MASK)
            return obs
        given = np.ones(self._mask_size) if info.get(MASK) is None else info[MASK]
        mask = checked_mask(given, self._mask_size, f"{self._name}'s ")
        return with_mask(obs, mask.astype(np.int8)[None], self._is_dict)


class MultiAgentEnv:
    """`turns` holds the agents that must act next, and is empty once the episode is over.

    Every episode has a seed of its own, so that its seed and its actions are enough to play it again.
    """

    def __init__(self, env: Any, observers: Mapping[str, Observer]) -> None:
        self.env, self._observers = env, observers
        self._ids = {str(agent): agent for agent in env.possible_agents}
        self.turns: dict[str, Turn] = {}
        self.returns: dict[str, float] = {}  # of the agents that have taken part in this episode
        self.steps = self._seed = 0
        self._moved: dict[str, Turn] = {}  # the agents whose outcome is still to come
        self._unpaid: dict[str, float] = {}
        self._actions: dict[str, list[np.ndarray]] = {}

    def reset(self, seed: int | None = None) -> None:
        self._seed = derive_seed(self._seed, "episode") if seed is None else seed
        self.turns, self.returns, self.steps = {}, {}, 0
        self._moved, self._unpaid, self._actions = {}, {}, {}
        self._begin(self._seed)
        if not self.turns:
            raise ConfigError(f"{self.env} has no agent to act after a reset. Start with at least one in `agents`.")

    def step(self, actions: Mapping[str, np.ndarray]) -> dict[str, Outcome]:
        """Take an action, as a policy gives it, for each of `turns`. Returns the outcomes that are now known."""
        given = {}
        for name in self.turns:
            given[self._ids[name]] = each_env_action(self._observers[name].spaces.action_space, actions[name][None])[0]
            if self.steps < LONGEST_LOG:
                self._actions.setdefault(name, []).append(actions[name])
        self._moved.update(self.turns)
        self.turns, self.steps = {}, self.steps + 1
        outcomes = self._play(given)
        if self._moved:
            present = set(map(str, self.env.agents)) if self.turns else set()
            for name in [name for name in self._moved if name not in present]:  # it left with neither flag
                outcomes[name] = Outcome(self._moved.pop(name).obs, self._unpaid.pop(name, 0.0), False, True)
        return outcomes

    def episode(self) -> dict[str, Any]:
        """What `replay` needs."""
        actions = {name: np.array(each) for name, each in self._actions.items()}
        return {"seed": self._seed, "steps": self.steps, "actions": actions, "fingerprint": self._fingerprint()}

    def replay(self, saved: Mapping[str, Any]) -> str | None:
        """Play a saved episode again. Returns None if it arrives where that was saved, and else what went wrong."""
        if saved["steps"] > LONGEST_LOG:
            return f"its episode is over {LONGEST_LOG:,} steps long"
        queues = {name: iter(np.array(each)) for name, each in saved["actions"].items()}
        before = global_generators()
        try:
            self.reset(saved["seed"])
            for _ in range(saved["steps"]):
                self.step({name: next(queues[name]) for name in self.turns})
        except Exception as error:  # an environment that has gone another way may refuse the old actions
            return f"playing its episode again raised {error!r}"
        if global_generators() != before:
            return "it draws from `random` or `numpy.random` (make a generator from reset's seed)"
        return None if self._fingerprint() == saved["fingerprint"] else "playing its episode again gave another result"

    def _begin(self, seed: int) -> None:
        raise NotImplementedError

    def _play(self, actions: Mapping[Any, Any]) -> dict[str, Outcome]:
        raise NotImplementedError

    def _pay(self, name: str, reward: Any) -> None:
        """A reward from before an agent's first action goes with that action."""
        self._check_known(name)
        if (number := as_number(reward)) is None:
            raise ConfigError(f"{name}'s reward should be one number, and is {reward!r}.")
        if not abs(reward := number) <= LARGEST_REWARD:
            raise NonFiniteError(f"{self.env} gave {name} a reward of {reward} at step {self.steps}. Fix that.")
        if reward:
            self.returns[name] = self.returns.get(name, 0.0) + reward
            self._unpaid[name] = self._unpaid.get(name, 0.0) + reward

    def _arrive(self, name: str, observation: Any, ends: tuple[Any, Any], info: Any) -> dict[str, Outcome]:
        """An agent observes. That closes its move, if it has made one, and gives it a turn unless it `ends`."""
        self._check_known(name)
        (terminated, truncated), moved, info = map(bool, ends), self._moved.pop(name, None), info or {}
        ended = terminated or truncated
        if ended and moved is None:
            return {}
        if observation is None and not ended:
            raise ConfigError(f"{self.env} gave no observation to {name}, which is to act. Give each live agent one.")
        obs = moved.obs if moved and observation is None else self._observers[name](observation, info, ended)
        if not ended:
            self.turns[name] = Turn(obs, info)
            self.returns.setdefault(name, 0.0)
        return {} if moved is None else {name: Outcome(obs, self._unpaid.pop(name, 0.0), terminated, truncated)}

    def _check_known(self, name: str) -> None:
        if name not in self._observers:
            raise ConfigError(f"{self.env} has an agent '{name}' that is not among its possible_agents. List it there.")

    def _fingerprint(self) -> str:
        digest = hashlib.sha256(repr([self.steps, self.returns, list(self.turns)]).encode())
        for turn in self.turns.values():
            for _, part in leaves(turn.obs):
                digest.update(part.tobytes())
        return digest.hexdigest()


class ParallelGame(MultiAgentEnv):
    """Every live agent acts at each step."""

    def _begin(self, seed: int) -> None:
        observations, infos = self._by_agent("reset", self.env.reset(seed=seed), "observations")
        for agent in self.env.agents:
            self._arrive(str(agent), observations.get(agent), (False, False), infos.get(agent))

    def _play(self, actions: Mapping[Any, Any]) -> dict[str, Outcome]:
        observations, rewards, terminations, truncations, infos = self._by_agent(
            "step", self.env.step(actions), "observations", "rewards", "terminations", "truncations"
        )
        for agent, reward in rewards.items():
            self._pay(str(agent), reward)
        outcomes, live = {}, list(self.env.agents)
        for agent in dict.fromkeys([*actions, *live]):
            terminated = terminations.get(agent, False)
            ends = terminated, truncations.get(agent, False) or not (terminated or agent in live)
            outcomes.update(self._arrive(str(agent), observations.get(agent), ends, infos.get(agent)))
        return outcomes

    def _by_agent(self, method: str, result: Any, *names: str) -> list[Mapping[Any, Any]]:
        """The dicts that a method returned: `names`, and then the infos, which may be None."""
        parts = [*result[:-1], result[-1] or {}] if isinstance(result, tuple | list) and result else []
        if len(parts) != len(names) + 1 or not all(isinstance(part, Mapping) for part in parts):
            raise ConfigError(
                f"{self.env}'s {method} should return ({', '.join(names)}, infos), each a dict by agent "
                f"(got {reprlib.repr(result)})."
            )
        return parts


class TurnBasedGame(MultiAgentEnv):
    """One agent acts at each step. Its outcome holds all that it was paid until its next turn."""

    def _begin(self, seed: int) -> None:
        self.env.reset(seed=seed)
        self._to_next_turn()

    def _play(self, actions: Mapping[Any, Any]) -> dict[str, Outcome]:
        self.env.step(*actions.values())
        return self._to_next_turn()

    def _to_next_turn(self) -> dict[str, Outcome]:
        env, outcomes = self.env, {}
        retired: set[str] = set()
        while not self.turns and env.agents:
            name = str(env.agent_selection)
            observation, reward, terminated, truncated, info = env.last()
            self._pay(name, reward)
            outcomes.update(self._arrive(name, observation, (terminated, truncated), info))
            if not self.turns:
                if name in retired:
                    raise ConfigError(f"{env} keeps {name} after step(None). Call _was_dead_step for a finished agent.")
                retired.add(name)
                env.step(None)
        return outcomes
