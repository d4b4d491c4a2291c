"""An environment that hangs, for processes that should not have to import torch."""

import os
import subprocess
from pathlib import Path

from gymnasium.envs.classic_control import CartPoleEnv


class Stuck(CartPoleEnv):
    """Its step starts a simulator, names both processes in files, and never returns."""

    def step(self, action):
        simulator = subprocess.Popen(["sleep", "1000"])
        for each in (os.getpid(), simulator.pid):
            Path(f"stuck-{each}").touch()
        sum(range(10**15))  # native code that holds the interpreter, so that no thread could end the process


class Untidy(CartPoleEnv):
    """Its step starts a simulator, which nothing of its own ends."""

    def step(self, action):
        self.simulator = subprocess.Popen(["sleep", "1000"])
        Path(f"simulator-{self.simulator.pid}").touch()
        return super().step(action)
