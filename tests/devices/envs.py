import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Camera(gym.Env):
    """Random pictures. It pays for the action that matches the first value's parity."""

    observation_space, action_space = spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._look(), {}

    def step(self, action):
        reward = float(action == self._seen.flat[0] % 2)
        return self._look(), reward, bool(self.np_random.random() < 0.1), False, {}

    def _look(self):
        space = self.observation_space
        self._seen = self.np_random.integers(space.high, dtype=space.dtype, endpoint=True)
        return self._seen


class Depth(Camera):
    observation_space = spaces.Box(0, 9, (3,), np.uint16)
