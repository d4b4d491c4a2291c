"""A recurrent model must carry a cue from the first step to the last."""

from functools import partial

import pytest
import torch

from policies.networks.memory import LSTM
from tests.learning.checks import check, train_small
from tests.learning.tasks import ImageRecall, Recall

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
