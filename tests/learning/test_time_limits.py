"""Every learner that bootstraps must do so through a time limit: Loop is worth 1 / (1 - 0.9) = 10."""

from functools import partial

import pytest

from policies.losses.temporal_difference import unscale
from tests.learning.checks import check, rows, train_small, trained_model
from tests.learning.tasks import Loop, OpenLoop

LOOP = ("run.env_steps=10_000", "policy.discount_factor=0.9", "eval.episodes=1")


def is_ten(value):
    return abs(value - 10) <= 0.5


def q_value(preset, nstep, seed, terminates=False):
    result = train_small(
        preset,
        seed,
        *LOOP,
        f"policy.nstep={nstep}",
        "policy.learn.updates_per_step=0.1",
        "policy.learn.learning_rate=2e-3",
        "policy.learn.target_period=100",  # each copy adds one term of the sum, and 9.5 takes 29 of them
        "policy.normalize.observations=false",
        *["policy.distributional.low=0", "policy.distributional.high=20"] * (preset == "rainbow"),
        env=partial(OpenLoop if preset == "r2d2" else Loop, terminates),
    )
    model = trained_model(result)
    return (unscale(model(first_features(model))) if preset == "r2d2" else model(rows([1]))).max().item()


def first_features(model):
    state = {name: part[None] for name, part in model.initial_state().items()}
    return model.remember(model.encode(rows([1])), state)[0]


def critic_value(seed, terminates=False):
    result = train_small(
        "ppo",
        seed,
        *LOOP,
        "policy.collect.steps_per_env=16",
        "policy.learn.batch_size=128",
        "policy.learn.epochs=5",
        "policy.learn.learning_rate=3e-3",
        env=partial(Loop, terminates),
    )
    return trained_model(result).value(rows([1])).item()


@pytest.mark.parametrize(
    ("preset", "nstep"),
    [
        pytest.param("simple-q", 1, marks=pytest.mark.learning),
        pytest.param("dqn", 1, marks=pytest.mark.learning),
        pytest.param("dqn", 3),
        pytest.param("rainbow", 3, marks=pytest.mark.learning),
        pytest.param("r2d2", 3, marks=pytest.mark.learning),
    ],
)
def test_q_learning_bootstraps_through_a_time_limit(preset, nstep):
    # With one step the ablation settles near 7.5, not 3.57, because the Huber loss caps the pull of the last rows.
    measure = partial(q_value, preset, nstep)
    check(measure, is_ten, ablation=partial(measure, terminates=True))


@pytest.mark.learning
def test_ppo_bootstraps_through_a_time_limit():
    check(critic_value, is_ten, ablation=partial(critic_value, terminates=True))


def actor_critic_value(preset, memory, seed, terminates=False):
    settings = ["policy.collect.steps_per_env=4", "policy.learn.learning_rate=3e-3", f"policy.model.memory={memory}"]
    settings += ["policy.learn.batch_size=32"] * (preset in ("impala", "appo"))
    settings += ["policy.model.memory_size=32", "policy.normalize.rewards=false"] * (memory == "lstm")
    model = trained_model(train_small(preset, seed, *LOOP, *settings, env=partial(Loop, terminates)))
    if memory == "none":
        return model.value(rows([1])).item()
    return model.value(first_features(model)).item()


@pytest.mark.learning
@pytest.mark.parametrize("memory", ["none", "lstm"])
@pytest.mark.parametrize("preset", ["a2c", "a3c", "impala", "appo"])
def test_actor_critics_bootstrap_through_a_time_limit(preset, memory):
    measure = partial(actor_critic_value, preset, memory)
    check(measure, is_ten, ablation=partial(measure, terminates=True))
