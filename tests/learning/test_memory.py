"""A recurrent model must carry a cue from the first step to the last."""

from functools import partial

import pytest
import torch

from policies.networks.memory import LSTM
from tests.learning.checks import check, train, train_small
from tests.learning.tasks import ImageRecall, Recall, cartpole_without_velocities

pytestmark = pytest.mark.learning

SMALL_LSTM = ("policy.model.memory=lstm", "policy.model.memory_size=64")


def with_zero_state(measure, seed):
    """The same run, with the state zeroed before every step, in acting and in learning."""
    step = LSTM.forward

    def forgetful(cell, projected, state):
        return step(cell, projected, {name: torch.zeros_like(part) for name, part in state.items()})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LSTM, "forward", forgetful)
        return measure(seed)


def image_return(seed):
    settings = ("run.env_steps=60_000", "policy.learn.learning_rate=1e-3")
    return train_small("a3c", seed, *SMALL_LSTM, *settings, env=ImageRecall).eval_return


def test_the_a3c_model_recalls_a_lit_quadrant():
    check(image_return, lambda value: value >= 0.9, ablation=partial(with_zero_state, image_return))


def vector_return(preset, seed):
    # Rollouts of 12 steps cut most streams in mid-episode, so the stored states matter too.
    settings = ["run.env_steps=20_000", "policy.learn.learning_rate=3e-3", "policy.collect.steps_per_env=12"]
    settings += ["policy.learn.batch_size=100"] * (preset != "a2c")
    return train_small(preset, seed, *SMALL_LSTM, *settings, env=partial(Recall, 5)).eval_return


@pytest.mark.parametrize("preset", ["a2c", "impala", "appo"])
def test_a_vector_cue_is_recalled(preset):
    measure = partial(vector_return, preset)
    check(measure, lambda value: value >= 0.9, ablation=partial(with_zero_state, measure))


def blind_cartpole_return(memory, seed):
    settings = [
        *("run.env_steps=100_000", "env.num_envs=16", "eval.episodes=20", "run.compile=false"),
        *("policy.discount_factor=0.98", "policy.gae_lambda=0.9", "policy.collect.steps_per_env=64"),
        *("policy.learn.batch_size=512", "policy.learn.learning_rate=[[0, 2e-3], [100%, 0]]"),
        *("policy.normalize.observations=true", "policy.normalize.rewards=true"),
    ]
    if memory != "none":
        settings += [f"policy.model.memory={memory}", "policy.model.memory_size=32", "policy.model.hidden_sizes=[32]"]
    return train("ppo", seed, *settings, env=cartpole_without_velocities).eval_return


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_ppo_balances_a_pole_whose_velocities_are_hidden_only_with_a_memory(memory):
    plain = partial(blind_cartpole_return, "none")
    check(partial(blind_cartpole_return, memory), lambda value: value >= 450, ablation=plain)
