from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from tests.learning.checks import check, train
from tests.learning.test_continuous import LINE

pytestmark = pytest.mark.learning


class Corridor(gym.Env):
    """It pays 1 at 20 units to the right, within 32 steps, and each step's push costs a little.

    Independent pushes of at most 1 get there in fewer than one episode in 5,000.
    """

    observation_space = action_space = LINE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.place = 0, 0.0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps, self.place = self.steps + 1, self.place + float(action[0])
        there = self.place >= 20
        return np.ones(1, np.float32), there - 0.002 * float(action[0] ** 2), there, self.steps == 32, {}


@pytest.mark.parametrize(("preset", "steps"), [("sac-gsde", 4000), ("ppo-gsde", 20_000)])
def test_noise_that_is_held_finds_what_fresh_noise_does_not(preset, steps):
    def score(seed, period=32):
        settings = f"run.env_steps={steps}", f"policy.noise_period={period}", "eval.episodes=1"
        settings += "policy.normalize.observations=false", "policy.discount_factor=0.98"
        soft = "policy.learn.temperature=0.001", "policy.learn.batch_size=64", "policy.learn.target_tau=0.05"
        return train(preset, seed, *settings, *soft * (preset == "sac-gsde"), env=Corridor).eval_return

    check(score, lambda value: value > 0.9, ablation=partial(score, period=1))
