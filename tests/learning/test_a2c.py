from functools import partial

import pytest

from policies import A2CPolicy, across_episodes
from policies.on_policy.a2c import add_advantages
from tests.learning.checks import check, train, train_small
from tests.learning.tasks import Delay, Point

pytestmark = pytest.mark.learning


def delay_return(seed, gae_lambda=0.95):
    settings = ("run.env_steps=60_000", f"policy.gae_lambda={gae_lambda}")
    return train_small("a2c", seed, *settings, env=partial(Delay, 6)).eval_return


def test_gae_credits_an_action_that_the_critic_cannot_see():
    check(delay_return, lambda value: value >= 0.9, ablation=partial(delay_return, gae_lambda=0))


@across_episodes
def advantages_of_other_rows(policy, batch, other_agent_batches):
    columns = add_advantages(policy, batch, other_agent_batches)
    advantage = columns["advantage"] - columns["advantage"].mean()  # the mean alone would say how the rollout went
    return {**columns, "advantage": policy.rng.permutation(advantage)}


ShuffledPolicy = A2CPolicy.with_updates("ShuffledPolicy", postprocess_fn=advantages_of_other_rows)


def cartpole_return(seed, policy="a2c"):
    return train("a2c", seed, "run.env_steps=150_000", policy=policy).eval_return


def test_discrete_actions():
    check(cartpole_return, lambda value: value >= 200, ablation=partial(cartpole_return, policy=ShuffledPolicy))


def point_return(seed, policy="a2c"):
    settings = ("run.env_steps=40_000", "policy.discount_factor=0.9", "policy.learn.learning_rate=2e-3")
    return train_small("a2c", seed, *settings, env=Point, policy=policy).eval_return


def test_continuous_actions():
    check(point_return, lambda value: value >= -5, ablation=partial(point_return, policy=ShuffledPolicy))
