"""Atari's Pong with the usual preprocessing: four grey frames of 84 by 84."""

import ale_py
import gymnasium as gym

gym.register_envs(ale_py)


def pong():
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1)), 4)
