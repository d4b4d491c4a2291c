from functools import partial

import pytest

from tests.learning.checks import check, rows, train_small, trained_model
from treadle.envs import Lock

pytestmark = pytest.mark.learning


def success_and_start_value(seed, target_period=500):
    result = train_small(
        "simple-q",
        seed,
        "run.env_steps=15_000",
        "policy.discount_factor=0.9",
        "policy.learn.updates_per_step=0.125",
        f"policy.learn.target_period={target_period}",
        env=partial(Lock, 5),
    )
    start, _ = Lock(5).reset()
    return result.eval_success, trained_model(result)(rows(start)).max().item()


def opens_and_knows_its_worth(outcome):
    success, start_value = outcome
    return success == 1 and abs(start_value - 0.9**4) <= 0.05


def test_target_copies_carry_the_reward_back_to_the_start():
    never_copied = partial(success_and_start_value, target_period=10**9)
    check(success_and_start_value, opens_and_knows_its_worth, ablation=never_copied)
