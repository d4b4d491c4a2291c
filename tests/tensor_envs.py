"""Tensor environments, and a simulator, whose every number is known."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from engine import TensorEnv


class Counting(TensorEnv):
    """Copy i counts up from 0, is paid the count, and terminates at i + 2. It changes its arguments in place."""

    observation_space, action_space = spaces.Box(0, 100, (1,)), spaces.Discrete(2)
    max_episode_steps = 3

    def reset(self, n):
        return {"count": torch.zeros(n, 1), "last": torch.arange(n) + 2}

    def step(self, state, action):
        state["count"] += 1
        action += 7
        return state, state["count"][:, 0], state["count"][:, 0] == state["last"]

    def observe(self, state):
        return state["count"]

    def is_success(self, state):
        return state["count"][:, 0] == state["last"]


class Reach(TensorEnv):
    observation_space, action_space = spaces.Box(-5, 5, (2,)), spaces.Box(-1, 1, (2,))
    max_episode_steps = 10

    def reset(self, n):
        return torch.rand(n, 2) * 2 - 1

    def step(self, state, action):
        state = state + 0.1 * action
        return state, -state.norm(dim=1), state.abs().amax(dim=1) > 4


class Mixed(TensorEnv):
    """Nested observations with a mask, and nested actions. It pays 1 for a move that the mask allows."""

    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(5),
        seen=spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(0, 60_000, (2,), np.uint16)]),
    )
    action_space = spaces.Dict(move=spaces.Discrete(3), press=spaces.MultiBinary(1))
    max_episode_steps = 4

    def reset(self, n):
        return torch.randint(3, (n,))

    def step(self, state, action):
        return self.reset(len(state)), action["move"] != state, action["press"][:, 0] == 2

    def observe(self, state):
        return {"action_mask": torch.arange(5) != state[:, None], "seen": (state + 1, state[:, None].repeat(1, 2))}


class Simulator(VectorEnv):
    """`Counting` as a GPU simulator would have it: it takes tensors, and writes each step into the same ones."""

    def __init__(self, num_envs, on="cpu", mode="SameStep", gives_final_obs=True):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode(mode)}
        self.single_observation_space, self.single_action_space = Counting.observation_space, spaces.Box(-0.1, 0.1)
        self._mode, self._gives_final_obs = mode, gives_final_obs
        self._count, self._last = torch.zeros(num_envs, 1, device=on), torch.arange(num_envs, device=on) + 2
        self._terminated, self._truncated = torch.zeros(2, num_envs, dtype=torch.bool, device=on)
        self.widest_action = torch.zeros((), device=on)

    def reset(self, *, seed=None, options=None):
        rows = (options or {}).get("reset_mask", torch.ones_like(self._terminated))
        self._terminated &= ~rows
        self._truncated &= ~rows
        return self._count.masked_fill_(rows[:, None], 0), {}

    def step(self, actions):
        self.widest_action = torch.maximum(self.widest_action, actions.abs().max())
        resetting = (self._terminated | self._truncated) & (self._mode == "NextStep")
        count = self._count.add_(1).masked_fill_(resetting[:, None], 0)[:, 0]
        self._terminated.copy_(count == self._last)
        self._truncated.copy_(count == 3)
        reward, info = count.clone(), {"is_success": self._terminated, "log": {"count": count.clone()}}
        if self._mode == "SameStep":
            info |= {"final_obs": self._count.clone()} if self._gives_final_obs else {}
            self._count.masked_fill_((self._terminated | self._truncated)[:, None], 0)
        return self._count, reward, self._terminated, self._truncated, info


class Lab(gym.Env):
    """The same in Isaac Lab's form: an `Env` that says it is a vector, with a Dict observation and no `final_obs`."""

    is_vector_env = True

    def __init__(self, num_envs, on="cpu"):
        self._inner, self.num_envs = Simulator(num_envs, on, gives_final_obs=False), num_envs
        self.single_observation_space = spaces.Dict(policy=self._inner.single_observation_space)
        self.single_action_space = self._inner.single_action_space
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        return {"policy": self._inner.reset()[0]}, {}

    def step(self, action):
        obs, *rest = self._inner.step(action)
        return {"policy": obs}, *rest


# Five steps of three copies of `Counting`, by copy. The last one meets the time limit.
COUNTED = {
    "obs": [[0, 1, 0, 1, 0], [0, 1, 2, 0, 1], [0, 1, 2, 0, 1]],
    "next_obs": [[1, 2, 1, 2, 1], [1, 2, 3, 1, 2], [1, 2, 3, 1, 2]],
    "reward": [[1, 2, 1, 2, 1], [1, 2, 3, 1, 2], [1, 2, 3, 1, 2]],
    "terminated": [[0, 1, 0, 1, 0], [0, 0, 1, 0, 0], [0, 0, 0, 0, 0]],
    "truncated": [[0, 0, 0, 0, 0], [0, 0, 1, 0, 0], [0, 0, 1, 0, 0]],
    "discount": [[0.5, 0, 0.5, 0, 0.5], [0.5, 0.5, 0, 0.5, 0.5], [0.5] * 5],
}
COUNTED_EPISODES = {"collect/return": [3, 6, 6, 3], "collect/length": [2, 3, 3, 2], "collect/success": [1, 1, 0, 1]}
