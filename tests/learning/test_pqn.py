from functools import partial

import pytest

from tests.learning.checks import SEEDS, check, train, train_small
from tests.learning.tasks import Delay

pytestmark = pytest.mark.learning


def share_matched(seed, q_lambda=0.65):
    return train_small(
        "pqn", seed, "run.env_steps=20_000", f"policy.q_lambda={q_lambda}", env=partial(Delay, 3)
    ).eval_return


def test_lambda_returns_carry_a_reward_past_states_that_do_not_show_its_cause():
    check(share_matched, lambda share: share == 1, ablation=partial(share_matched, q_lambda=0))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("env", "threshold"), [("CartPole-v1", 490), ("Acrobot-v1", -100)])
def test_the_preset(env, threshold, seed):
    assert train("pqn", seed, "env.type=tensor", f"env.id={env}", "eval.episodes=50").eval_return >= threshold
