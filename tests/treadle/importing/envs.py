"""Environments with each kind of space."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


VECTOR = spaces.Box(np.float32([-1, -2, 0]), np.float32([1, 2, 5]))
OBSERVATIONS = {
    "vector": VECTOR,
    "category": spaces.Discrete(5),
    "categories": spaces.MultiDiscrete([3, 4]),
    "bytes": image(6),
    "tiny": image(4, 5, 3),
    "board": spaces.Box(0, 3, (20, 20, 3), np.uint8),
    "colour": image(36, 40, 3),
    "planes": image(2, 36, 40),
    "floats": spaces.Box(0, 1, (2, 36, 40)),
    "unsorted": spaces.Dict([("z", VECTOR), ("a", spaces.Discrete(3)), ("m", spaces.MultiBinary(2))]),
    "camera": spaces.Dict([("view", image(36, 36, 3)), ("joints", VECTOR)]),
}
ACTIONS = {
    "choice": spaces.Discrete(3),
    "choices": spaces.MultiDiscrete([2, 4]),
    "bits": spaces.MultiBinary(3),
    "arm": spaces.Box(np.float32([0, -1]), np.float32([10, 3])),
}


class Noise(gym.Env):
    """Random observations and rewards, in episodes of 6 steps."""

    def __init__(self, sees="vector", acts="choice"):
        self.observation_space, self.action_space = OBSERVATIONS[sees], ACTIONS[acts]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), self.np_random.normal(), False, self.steps == 6, {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


class Masked(Noise):
    def action_masks(self):
        return np.array([True, False, False])


def naming(sees="vector", acts="choice"):
    return [f"env.id={__name__}:Noise", f"env.kwargs.sees={sees}", f"env.kwargs.acts={acts}"]
