from functools import partial

import pytest

from policies import PPOPolicy, across_episodes
from policies.on_policy.ppo import add_advantages
from tests.learning.checks import check, rows, train, train_small, trained_model
from tests.learning.tasks import Delay, Point


def kl_after_one_batch(seed, restraint=()):
    """How far 200 epochs on 256 rows move the policy, which starts all but uniform."""
    result = train_small(
        "ppo",
        seed,
        "run.env_steps=256",
        "policy.collect.steps_per_env=32",
        "policy.learn.batch_size=256",
        "policy.learn.epochs=200",
        "policy.learn.clip_range=null",
        *(f"policy.learn.{setting}" for setting in restraint),
        env=partial(Delay, 1),
    )
    assert result.updates == 200
    probabilities = trained_model(result)(rows(*map(Delay(1).first_observation, range(4)))).softmax(1)
    return (0.25 / probabilities).log().mean().item()


@pytest.mark.parametrize("restraint", ["clip_range=0.2", pytest.param("kl_weight=3", marks=pytest.mark.learning)])
def test_many_epochs_stay_near_the_policy_that_acted(restraint):
    check(partial(kl_after_one_batch, restraint=[restraint]), lambda kl: kl < 0.2, ablation=kl_after_one_batch)


@across_episodes
def advantages_of_other_rows(policy, batch, other_agent_batches):
    columns = add_advantages(policy, batch, other_agent_batches)
    return {**columns, "advantage": columns["advantage"][policy.rng.permutation(len(batch.reward))]}


ShuffledPolicy = PPOPolicy.with_updates("ShuffledPolicy", postprocess_fn=advantages_of_other_rows)


def cartpole_return(seed, policy="ppo"):
    return train("ppo-cartpole", seed, policy=policy).eval_return


@pytest.mark.learning
def test_discrete_actions():
    check(cartpole_return, lambda value: value >= 450, ablation=partial(cartpole_return, policy=ShuffledPolicy))


def point_return(seed, policy="ppo"):
    result = train_small(
        "ppo",
        seed,
        "run.env_steps=30_000",
        "policy.discount_factor=0.9",
        "policy.collect.steps_per_env=64",
        "policy.learn.batch_size=128",
        "policy.learn.epochs=4",
        "policy.learn.learning_rate=1e-3",
        env=Point,
        policy=policy,
    )
    return result.eval_return


@pytest.mark.learning
def test_continuous_actions():
    check(point_return, lambda value: value >= -5, ablation=partial(point_return, policy=ShuffledPolicy))
