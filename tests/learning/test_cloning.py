"""BC copies the data, and MARWIL improves on it."""

from functools import partial

import numpy as np
import pytest

import treadle
from tests.learning.checks import check, rows, train, trained_model
from tests.learning.tasks import Delay, Loop, Point, expert
from tests.recordings import played, saved

pytestmark = pytest.mark.learning
SHORT = ("run.compile=false", "run.env_steps=2000", "policy.learn.learning_rate=1e-3")


@pytest.mark.parametrize("length", [1, 3])
def test_marwil_favours_the_action_that_paid(length):
    def right_action_probability(seed, beta=1):
        env = Delay(length)
        result = train("marwil", seed, *SHORT, f"policy.learn.beta={beta}", data=saved(played(env, 5000, seed=seed)))
        logits = trained_model(result)(rows(*map(env.first_observation, range(4))))
        return logits.softmax(1).diagonal().mean().item()

    check(right_action_probability, lambda p: p >= 0.7, ablation=partial(right_action_probability, beta=0))


def test_marwil_bootstraps_at_a_time_limit():
    def value(seed, terminates=False):
        result = train("marwil", seed, *SHORT, "policy.discount_factor=0.9", data=saved(played(Loop(terminates), 100)))
        return trained_model(result).value(rows(np.ones(1))).item()

    check(value, lambda value: abs(value - 10) <= 0.5, ablation=partial(value, terminates=True))


def cloned_expert(seed, shuffled=False):
    arrays = played(Point(), 20, expert, seed)
    if shuffled:
        np.random.default_rng(seed).shuffle(arrays["actions"])
    return train("bc", seed, *SHORT, "eval.episodes=100", data=saved(arrays, rewards=None), env=Point)


def test_bc_copies_an_expert():
    check(
        lambda seed: cloned_expert(seed).eval_return,
        lambda score: score >= -4,
        ablation=lambda seed: cloned_expert(seed, shuffled=True).eval_return,
    )


def test_ppo_keeps_a_cloned_start():
    def score(seed, warm=True):
        start = {"init_from": cloned_expert(seed).run_dir} if warm else {}
        settings = ("run.compile=false", "run.env_steps=2048", "eval.episodes=100")
        return treadle.train("ppo", *settings, seed=seed, env=Point, run=start, progress=False).eval_return

    check(score, lambda score: score >= -4, ablation=partial(score, warm=False))
