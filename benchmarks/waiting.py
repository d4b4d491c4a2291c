"""An environment whose steps cost time but no processor."""

import time

import gymnasium as gym


class WaitingCartPole(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.005)
        return super().step(action)
