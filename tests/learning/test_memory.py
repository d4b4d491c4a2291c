"""A recurrent model must carry a cue from the first step to the last."""

from functools import partial

import pytest
import torch

from engine import Role, task
from policies.execution.hogwild import SharedModel
from policies.networks.recurrent import LSTM
from tests.learning.checks import assert_mostly, check, train_small
from tests.learning.tasks import ImageRecall, Recall

pytestmark = pytest.mark.learning

SMALL_LSTM = ("policy.model.memory=lstm", "policy.model.memory_size=64")


def forgetful(cell, projected, state, step=LSTM.forward):
    return step(cell, projected, {name: torch.zeros_like(part) for name, part in state.items()})


def with_zero_state(measure, seed):
    """The same run, with the state zeroed before every step, in acting and in learning."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LSTM, "forward", forgetful)
        return measure(seed)


def image_return(seed, ablate=lambda: None):
    """Two workers train, and the parent evaluates. Every process calls `ablate` as it builds an environment."""

    def make():
        ablate()
        return ImageRecall()

    settings = ("run.env_steps=60_000", "policy.learn.learning_rate=1e-3", "run.collectors=2")
    return train_small("a3c", seed, *SMALL_LSTM, *settings, env=make).eval_return


def zero_the_state():
    if task.has_role(Role.COLLECTOR):
        LSTM.forward = forgetful


def unshare_the_model():
    if task.has_role(Role.COLLECTOR):
        SharedModel.apply = lambda shared, gradients: shared._policy.apply_gradients(gradients)
        SharedModel.pull = lambda shared: None


def test_a3c_workers_teach_the_shared_model_to_recall_a_lit_quadrant(workers):
    def passes(value):
        return value >= 0.9

    check(image_return, passes, ablation=partial(image_return, ablate=unshare_the_model))
    forgetting = partial(with_zero_state, partial(image_return, ablate=zero_the_state))
    assert_mostly(forgetting, lambda value: not passes(value), "with no memory it should miss")


def vector_return(preset, seed):
    # Rollouts of 12 steps cut most streams in mid-episode, so the stored states matter too.
    settings = ["run.env_steps=40_000", "policy.learn.learning_rate=3e-3", "policy.collect.steps_per_env=12"]
    settings += ["policy.learn.batch_size=100"] * (preset != "a2c")
    settings += ["policy.learn.entropy_weight=0.05"]  # or one cue of the four is sometimes given up early
    return train_small(preset, seed, *SMALL_LSTM, *settings, env=partial(Recall, 5)).eval_return


@pytest.mark.parametrize("preset", ["a2c", "impala", "appo"])
def test_a_vector_cue_is_recalled(preset):
    measure = partial(vector_return, preset)
    check(measure, lambda value: value >= 0.9, ablation=partial(with_zero_state, measure))
