"""TD3+BC, IQL, and a dataset beside replay."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from tests.learning.checks import check, train
from tests.learning.tasks import Fork
from tests.learning.test_continuous import LINE, OneStep
from tests.recordings import played, saved

pytestmark = pytest.mark.learning

QUICK = "run.env_steps=2000", "policy.model.hidden_sizes=[32, 32]", "policy.learn.batch_size=64", "eval.episodes=1"
QUICK += "policy.learn.learning_rate=3e-3", "policy.learn.target_tau=0.05"


def return_near_a_cliff(seed, alpha=1):
    """The data stays within 0.2 of the middle. The reward is 2 plus the action up to 0.6, and beyond that 0.

    The loss a² - alpha * Q / |Q| is least near a = 0.22.
    """
    actions, ones = np.random.default_rng(seed).uniform(-0.2, 0.2, (2000, 1)), np.ones((2000, 1))

    def reward(action):
        return np.where(action <= 0.6, 2 + action, 0).squeeze(-1)

    file = saved({"observations": ones, "actions": actions, "rewards": reward(actions), "terminals": ones})
    settings = *QUICK, f"policy.learn.alpha={alpha}", f"data.source={file}"
    return train("td3-bc", seed, *settings, env=partial(OneStep, LINE, reward)).eval_return


@pytest.mark.parametrize("alpha", [0, 1e4], ids=["cloning alone", "value alone"])
def test_td3_bc_improves_on_the_data_and_stays_near_it(alpha):
    check(return_near_a_cliff, lambda value: value >= 2.1, ablation=partial(return_near_a_cliff, alpha=alpha))


def test_iqls_expectile_values_the_best_of_the_recorded_actions():
    """At 0.5 it values the uniform policy of the data, and so leaves the fork for 0.6."""

    def score(seed, expectile=0.95):
        settings = *QUICK, f"policy.learn.expectile={expectile}", "policy.learn.beta=10"
        file = saved(played(Fork(), 2000, seed=seed))
        return train("iql", seed, *settings, "policy.learn.actor_learning_rate=null", data=file, env=Fork).eval_return

    check(score, lambda value: value == 1, ablation=partial(score, expectile=0.5))


class Ledge(gym.Env):
    """It pays 1 for ten steps in a row whose action is between 0.25 and 0.75. Any other action ends the episode."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), LINE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps, held = self.steps + 1, bool(0.25 < action[0] < 0.75)
        across = held and self.steps == 10
        return np.float32([self.steps / 10]), float(across), across or not held, False, {}


def test_a_few_demonstrations_fill_half_of_each_batch():
    """Random play crosses once in a million episodes."""

    def score(seed, mixed=True):
        rng = np.random.default_rng(seed)
        file = saved(played(Ledge(), 5, act=lambda obs: rng.uniform(0.4, 0.6, 1).astype(np.float32)))
        stage = f"data.source={file}", "stages.mixed={type: mixed_sampler, replace: replay_sampler}"
        settings = *QUICK, "run.env_steps=3000", "policy.learn.warmup_steps=200", "policy.learn.temperature=0.01"
        return train("sac", seed, *settings, "policy.backup_entropy=false", *stage * mixed, env=Ledge).eval_return

    check(score, lambda value: value == 1, ablation=partial(score, mixed=False))
