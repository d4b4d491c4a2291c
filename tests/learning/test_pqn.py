from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from tests.learning.checks import SEEDS, check, rows, train, train_small, trained_model
from tests.learning.tasks import Delay

pytestmark = pytest.mark.learning


def share_matched(seed, q_lambda=0.65):
    return train_small(
        "pqn", seed, "run.env_steps=20_000", f"policy.q_lambda={q_lambda}", env=partial(Delay, 3)
    ).eval_return


def test_lambda_returns_carry_a_reward_past_states_that_do_not_show_its_cause():
    check(share_matched, lambda share: share == 1, ablation=partial(share_matched, q_lambda=0))


class Doubling(gym.Env):
    """It pays 1, and is cut off in a state that looks like the first, but twice as large (after Tsitsiklis 1996)."""

    observation_space, action_space = spaces.Box(0, 20, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([10]), {}

    def step(self, action):
        return np.float32([20]), 1.0, False, True, {}


def test_layer_norm_keeps_bootstrapping_from_running_away():
    """No return is above 5. A plain network raises the next state's value twice as fast as the one that it fits."""

    def value(seed, norm="layer"):
        settings = "run.env_steps=4000", "policy.collect.steps_per_env=2", "policy.learn.batch_size=16"
        settings += "policy.discount_factor=0.8", "policy.learn.learning_rate=0.01", "policy.model.hidden_sizes=[32]"
        result = train_small("pqn", seed, *settings, f"policy.model.norm={norm}", env=Doubling)
        return round(trained_model(result)(rows([10])).max().item(), 1)

    check(value, lambda value: 3 < value < 8, ablation=partial(value, norm="none"))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("env", "threshold"), [("CartPole-v1", 490), ("Acrobot-v1", -100)])
def test_the_preset(env, threshold, seed):
    assert train("pqn", seed, "env.type=tensor", f"env.id={env}", "eval.episodes=50").eval_return >= threshold
