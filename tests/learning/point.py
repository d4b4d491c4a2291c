"""A continuous task with a known expert."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Point(gym.Env):
    """Move to the origin, by up to 0.1 a step on each axis, for 30 steps. `expert` scores -2.4, and staying -23."""

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(-5, 5, (2,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.position = 0, self.np_random.uniform(-1, 1, 2)
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.steps += 1
        self.position = self.position + 0.1 * action
        return self.position.astype(np.float32), -float(np.linalg.norm(self.position)), False, self.steps == 30, {}


def expert(obs):
    return np.clip(-10 * obs, -1, 1)
