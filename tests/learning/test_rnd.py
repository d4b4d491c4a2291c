from functools import partial

import numpy as np
import pytest

from tests.learning.checks import check, logged, train

pytestmark = pytest.mark.learning


def constant_bonus(batch):
    return np.full(len(batch["reward"]), 0.1)


def best_training_success(seed, reward_model="rnd"):
    return max(logged(train("ppo-rnd-lock", seed, reward_model=reward_model), "collect/success"))


def test_novelty_finds_a_reward_that_chance_finds_once_in_a_million_episodes():
    constant = partial(best_training_success, reward_model=constant_bonus)
    check(best_training_success, lambda success: success > 0, ablation=constant)
