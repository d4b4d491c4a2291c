"""A potential must lead the way to a reward that chance would not find, and must not outweigh the reward."""

from functools import partial

import numpy as np
import pytest

from tests.learning.checks import assert_mostly, check, train

pytestmark = pytest.mark.learning

LOCK = ("env.id=treadle.envs:Lock", "env.num_envs=8", "run.env_steps=40_000", "eval.episodes=1")
LOCK += ("policy.collect.steps_per_env=20", "policy.learn.batch_size=160", "policy.learn.learning_rate=1e-3")
LOCK += ("policy.gae_lambda=0.5",)  # over a whole episode the potentials cancel, and lead nowhere


def progress(obs, scale: float):
    return scale * obs @ np.arange(1, obs.shape[1] + 1) / obs.shape[1]


def opened(scale, seed, *settings):
    model = {"type": "shaping", "potential": {"type": progress, "kwargs": {"scale": scale}}}
    return train("ppo", seed, *LOCK, *settings, reward_model=model).eval_success


def test_it_opens_a_lock_of_twenty_steps():
    check(partial(opened, 10), bool, ablation=partial(opened, 0))


def test_a_misleading_potential_leaves_the_best_policy_as_it_was():
    """Paid as a plain bonus, it would cost more to open this short lock than that pays."""
    assert_mostly(lambda seed: opened(-2, seed, "env.kwargs.length=3"), bool)
