"""Parts as a user would write them, for `choices.py`."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from engine import TensorEnv


def q_network(observation_space, action_space):
    """Of the size that `dqn-cartpole` has."""
    inputs, outputs = observation_space.shape[0], action_space.n
    return nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, outputs))


class Swing(TensorEnv):
    """Pendulum, with a dict for its state."""

    observation_space, action_space = gym.spaces.Box(-8, 8, (3,)), gym.spaces.Box(-2, 2, (1,))
    max_episode_steps = 200

    def reset(self, n):
        return {"angle": (torch.rand(n) * 2 - 1) * torch.pi, "speed": torch.rand(n) * 2 - 1}

    def step(self, state, action):
        angle, speed, torque = state["angle"], state["speed"], action.squeeze(1)
        cost = torch.atan2(angle.sin(), angle.cos()) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
        speed = torch.clamp(speed + 0.05 * (15 * torch.sin(angle) + 3 * torque), -8, 8)
        return {"angle": angle + 0.05 * speed, "speed": speed}, -cost, torch.zeros(len(cost), dtype=torch.bool)

    def observe(self, state):
        return torch.stack([state["angle"].cos(), state["angle"].sin(), state["speed"]], dim=1)


class Screens(gym.Env):
    """Noise with the shape of MinAtar's screens."""

    observation_space, action_space = gym.spaces.Box(0, 1, (10, 10, 4), bool), gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._screen(), {}

    def step(self, action):
        return self._screen(), float(action == 0), self.np_random.random() < 0.02, False, {}

    def _screen(self):
        return self.np_random.random((10, 10, 4), np.float32) < 0.1


class SmallConvolution(nn.Module):
    """MinAtar's network: 16 filters of 3 by 3, and 128 units."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        convolution = nn.Conv2d(observation_space.shape[2], 16, 3), nn.ReLU(), nn.Flatten()
        self.layers = nn.Sequential(*convolution, nn.Linear(16 * 8 * 8, 128), nn.ReLU(), nn.Linear(128, action_space.n))

    def forward(self, obs):
        return self.layers(obs.permute(0, 3, 1, 2).float())
