from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from tests.learning.checks import check, train_small

pytestmark = pytest.mark.learning


class Bar(gym.Env):
    """One step, which pays 1 for saying which way a bar lies. It is up to `off_centre` pixels from the middle."""

    observation_space, action_space = spaces.Box(0, 255, (9, 9), np.uint8), spaces.Discrete(2)

    def __init__(self, off_centre=0):
        self.off_centre = off_centre

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_upright, self.image = self.np_random.integers(2), np.zeros((9, 9), np.uint8)
        row, column = 4 + self.np_random.integers(-self.off_centre, self.off_centre + 1, 2)
        (self.image.T if self.is_upright else self.image)[row, column - 1 : column + 2] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.is_upright), True, False, {}


def share_named_off_centre(seed, shifts=True):
    stages = {"shift": {"type": "random_shift", "before": "trainer", "kwargs": {"pad": 2}}} if shifts else {}
    settings = ["run.env_steps=2400", "policy.nstep=1", "policy.learn.warmup_steps=200", "eval.env.kwargs.off_centre=2"]
    settings += ["policy.learn.updates_per_step=0.125", "policy.learn.learning_rate=3e-3"]
    settings += ["policy.model.encoder={type: minatar, kwargs: {channels: 8, features: 32}}"]
    return train_small("dqn", seed, *settings, env=Bar, stages=stages).eval_return


def test_shifts_teach_a_network_places_that_it_never_saw():
    measure = share_named_off_centre
    check(measure, lambda share: share >= 0.95, ablation=partial(measure, shifts=False))
