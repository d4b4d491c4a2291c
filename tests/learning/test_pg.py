from functools import partial

import pytest

from policies import PGPolicy, across_episodes
from tests.learning.checks import check, train_small
from tests.learning.tasks import Delay

pytestmark = pytest.mark.learning


@across_episodes
def immediate_reward(policy, batch, other_agent_batches):
    return {"advantage": batch.reward - batch.reward.mean()}


ShortSightedPolicy = PGPolicy.with_updates("ShortSightedPolicy", postprocess_fn=immediate_reward)


def delay_return(seed, policy="pg"):
    budget = ("run.env_steps=100_000", "policy.collect.steps_per_env=125")
    return train_small("pg", seed, *budget, env=partial(Delay, 6), policy=policy).eval_return


def test_returns_credit_an_early_action():
    check(delay_return, lambda value: value >= 0.9, ablation=partial(delay_return, policy=ShortSightedPolicy))
