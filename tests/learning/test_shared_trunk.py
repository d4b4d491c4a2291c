"""A network whose actor and critic share layers learns CartPole, whose returns reach 100, with no setting for that."""

from functools import partial
from statistics import fmean

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from tests.learning.checks import SEEDS, assert_mostly, check, train

pytestmark = pytest.mark.learning

RAW = "policy.normalize.rewards=false"
LSTM = ("policy.model.memory=lstm", "policy.model.memory_size=64", "policy.model.hidden_sizes=[64]")
SHORT_PPO = ("policy.collect.steps_per_env=128", "policy.learn.batch_size=256", "policy.learn.epochs=4")


def cartpole_return(preset, settings, seed, **overrides):
    return train(preset, seed, "run.compile=false", "run.collectors=0", *settings, **overrides).eval_return


def test_ppo_with_an_lstm_reaches_a_mean_of_300_over_five_seeds():
    settings = (*LSTM, *SHORT_PPO, "run.env_steps=51_200")
    returns = [cartpole_return("ppo", settings, SEEDS[0] + index) for index in range(5)]
    print(returns)
    assert fmean(returns) >= 300
    assert_mostly(partial(cartpole_return, "ppo", (*settings, RAW)), lambda value: value < 300, "raw should miss")


@pytest.mark.parametrize("preset", ["a2c", "impala", "appo"])
def test_the_other_actor_critics_learn_with_an_lstm(preset):
    settings = (*LSTM, "run.env_steps=100_000")
    raw = partial(cartpole_return, preset, (*settings, RAW))
    check(partial(cartpole_return, preset, settings), lambda value: value >= 200, ablation=raw)


def cartpole_as_an_image():
    """Each of its four numbers is the brightness of a quadrant."""

    def draw(obs):
        levels = 128 + 127 * np.clip(obs / [2.4, 2, 0.21, 2], -1, 1)
        return np.kron(levels.reshape(1, 2, 2), np.ones((6, 6))).astype(np.uint8)

    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), draw, spaces.Box(0, 255, (1, 12, 12), np.uint8))


def test_ppo_learns_through_convolutions():
    def measure(seed, *more):
        return cartpole_return("ppo", (*SHORT_PPO, "run.env_steps=51_200", *more), seed, env=cartpole_as_an_image)

    check(measure, lambda value: value >= 200, ablation=lambda seed: measure(seed, RAW))
