"""Bandits explore their way to low regret."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from tests.learning.checks import check, logged, train
from treadle.envs import LinearBandit

pytestmark = pytest.mark.learning
STEPS = 1000


class Ladder(gym.Env):
    """Ten arms that pay 0.1, 0.2, ..., 1, with noise. The first is the worst, and wins ties."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        mean = (action + 1) / 10
        return np.ones(1, np.float32), self.np_random.normal(mean, 0.1), True, False, {"regret": 1 - mean}


def regret(preset, env, seed, *settings):
    result = train(preset, seed, f"run.env_steps={STEPS}", "eval.episodes=1", *settings, env=env)
    return logged(result, "cumulative_regret")[-1]


@pytest.mark.parametrize(("preset", "most"), [("lin-ucb", 50), ("lin-ts", 200)])
def test_fixed_arms(preset, most):
    measure = partial(regret, preset, Ladder)
    check(measure, lambda total: total <= most, ablation=lambda seed: measure(seed, "policy.explore.alpha=0"))


@pytest.mark.parametrize("preset", ["lin-ucb", "lin-ts"])
def test_items(preset):
    def with_items():
        return LinearBandit(items=True)

    def with_slots_alone():
        return gym.wrappers.TransformObservation(with_items(), lambda obs: np.ones(1), Ladder.observation_space)

    random_play = STEPS * 1.53875  # the expected largest of ten standard normal draws
    check(
        lambda seed: regret(preset, with_items, seed) / random_play,
        lambda share: share < 0.1,
        ablation=lambda seed: regret(preset, with_slots_alone, seed) / random_play,
    )
