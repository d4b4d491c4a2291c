"""Tiny PettingZoo games with known answers."""

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from policies import build_policy

NUMBER = spaces.Box(-99, 99, (1,), np.float32)


class Parallel(ParallelEnv):
    """`spaces` has each agent's observation and action spaces."""

    def observation_space(self, agent):
        return self.spaces[agent][0]

    def action_space(self, agent):
        return self.spaces[agent][1]

    @property
    def possible_agents(self):
        return list(self.spaces)


class Visits(Parallel):
    """Each agent stays over (first step, last step, how it ends). It sees the time plus 10 times its place in the list.

    Step t pays `rewards[t - 1]`, and 1 past those. With `noise`, observations are random and actions matter.
    """

    def __init__(self, stays=None, rewards=(1, 5), noise=False, boxes=False, sees=None):
        self.stays = stays or {"a": (0, 2, "terminated"), "b": (0, 4, "truncated")}
        self.spaces = dict.fromkeys(self.stays, (NUMBER, spaces.Box(-1, 1, (1,)) if boxes else spaces.Discrete(2)))
        self.rewards, self.noise, self.sees, self.asked = [*rewards, *[1] * 99], noise, sees, []

    def reset(self, seed=None, options=None):
        self.time, self.rng = 0, np.random.default_rng(seed)
        self.asked.append("reset")
        return self.arrive([])

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        self.asked.append("".join(actions))
        self.time += 1
        obs, infos = self.arrive(list(actions))
        ends = {agent: self.stays[agent][2] if agent not in self.agents else None for agent in obs}
        rewards = {agent: self.rewards[self.time - 1] + self.noise * np.sum(a) for agent, a in actions.items()}
        flags = [{agent: end == kind for agent, end in ends.items()} for kind in ("terminated", "truncated")]
        return obs, rewards, *flags, infos

    def arrive(self, acted):
        self.agents = [agent for agent, (first, last, _) in self.stays.items() if first <= self.time < last]
        seen = {agent: self.time + 10 * place for place, agent in enumerate(self.stays)}
        obs = {
            agent: np.float32([self.rng.normal() if self.noise else seen[agent]]) for agent in [*acted, *self.agents]
        }
        return obs, {agent: {} if self.sees is None else {"visible_agents": self.sees[agent]} for agent in obs}


def comings_and_goings(boxes=False):
    """Some fragments hold no row of c's, and there is never one of d's."""
    stays = {"a": (0, 3, "terminated"), "b": (0, 9, "truncated"), "c": (6, 9, "truncated"), "d": (50, 51, "truncated")}
    return Visits(stays, noise=True, boxes=boxes)


class Unlike(Parallel):
    """Agents of different spaces. `picker` may take only the action that its mask allows, which it gets in `info`."""

    def __init__(self):
        seen = spaces.Dict(place=spaces.Discrete(3), speed=NUMBER)
        hybrid = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))])
        self.spaces = {"picker": (NUMBER, spaces.Discrete(3)), "mover.0": (seen, hybrid), "mover.1": (seen, hybrid)}

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.rng = self.possible_agents, 0, np.random.default_rng(seed)
        return self.observe()

    def step(self, actions):
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        assert actions["picker"] == self.allowed
        self.time += 1
        (obs, infos), over = self.observe(), self.time == 5
        self.agents = [] if over else self.agents
        return obs, dict.fromkeys(obs, self.rng.normal()), dict.fromkeys(obs, False), dict.fromkeys(obs, over), infos

    def observe(self):
        self.allowed, number = self.rng.integers(3), np.float32([self.rng.normal()])
        obs = {"picker": number, **dict.fromkeys(["mover.0", "mover.1"], {"place": self.time % 3, "speed": number})}  # noqa: RUF024
        return obs, {"picker": {"action_mask": np.eye(3, dtype=np.int8)[self.allowed]}}


class Turns(AECEnv):
    """x and o take five turns in all, and see the count. Turn t pays its mover t, and the other 10 t."""

    def __init__(self, boxes=False):
        self.possible_agents, self.actions = ["x", "o"], spaces.Box(-1, 1, (1,)) if boxes else spaces.Discrete(2)

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return self.actions

    def observe(self, agent):
        return np.float32([self.time])

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.time = ["x", "o"], "x", 0
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {"x": {}, "o": {}}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.time, self.agent_selection = self.time + 1, "o" if mover == "x" else "x"
        self._cumulative_rewards[mover], self.rewards = 0, {mover: self.time, self.agent_selection: 10 * self.time}
        self.terminations = dict.fromkeys(self.agents, self.time == 5)
        return self._accumulate_rewards()


class NameYourBit(Parallel):
    """One step. Each sees a bit and z ~ N(0, 1), and earns 1 for naming its bit, plus 10 times its partner's z."""

    def __init__(self):
        self.spaces = dict.fromkeys("ab", (spaces.Box(-np.inf, np.inf, (2,), np.float32), spaces.Discrete(2)))

    def reset(self, seed=None, options=None):
        rng, self.agents = np.random.default_rng(seed), ["a", "b"]
        self.obs = {agent: np.float32([rng.integers(2), rng.normal()]) for agent in self.agents}
        return self.obs, {}

    def step(self, actions):
        self.agents = []
        rewards = {own: (actions[own] == self.obs[own][0]) + 10 * self.obs[other][1] for own, other in ("ab", "ba")}
        return self.obs, rewards, dict.fromkeys("ab", True), dict.fromkeys("ab", False), {}


class Echo(Parallel):
    """Ten steps. The leader sees nothing, and is paid 0.1 for action 2 or 3. The follower sees its latest action."""

    def __init__(self):
        self.spaces = {"leader": (NUMBER, spaces.Discrete(4)), "follower": (spaces.Discrete(4), spaces.Discrete(2))}

    def reset(self, seed=None, options=None):
        self.agents, self.time = self.possible_agents, 0
        return {"leader": np.ones(1, np.float32), "follower": 2}, {}

    def step(self, actions):
        self.time += 1
        obs, over = {"leader": np.ones(1, np.float32), "follower": actions["leader"]}, self.time == 10
        self.agents = [] if over else self.agents
        rewards = {"leader": 0.1 * (actions["leader"] >= 2), "follower": 0}
        return obs, rewards, dict.fromkeys(obs, False), dict.fromkeys(obs, over), {}


class Openings(Parallel):
    """`first` draws at once with action 0, or plays one of seven bad openings, which `second` then sees.

    Any opening loses 1, and 1 more if `second` answers with the same number.
    """

    def __init__(self):
        self.spaces = dict.fromkeys(["first", "second"], (spaces.Discrete(8), spaces.Discrete(8)))

    def reset(self, seed=None, options=None):
        self.agents, self.opening = self.possible_agents, 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        won = bool(self.opening) * (1.0 + (actions["second"] == self.opening))
        self.opening = 0 if self.opening else actions["first"]
        obs, over = dict.fromkeys(actions, self.opening), not self.opening
        self.agents = [] if over else self.agents
        return obs, {"first": -won, "second": won}, dict.fromkeys(obs, over), dict.fromkeys(obs, False), {}


def repeat_or_guess(policy, step):
    return {"action": torch.where(step.obs < 2, step.obs, step.noise.argmax(1) if step.explore else 0)}


Follower = build_policy(
    "Follower", tolerates_lag=True, action_sampler_fn=repeat_or_guess, update_fn=lambda policy, batch: None
)
