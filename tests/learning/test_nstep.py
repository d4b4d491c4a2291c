from functools import partial

import pytest

from tests.learning.checks import check, train_small
from tests.learning.tasks import Delay

pytestmark = pytest.mark.learning


def delay_return(seed, nstep=5):
    budget = ("run.env_steps=20_000", "policy.learn.updates_per_step=0.05")
    return train_small("dqn", seed, *budget, f"policy.nstep={nstep}", env=partial(Delay, 5)).eval_return


def test_windows_reach_a_reward_that_the_states_between_do_not_show():
    check(delay_return, lambda value: value >= 0.9, ablation=partial(delay_return, nstep=1))
