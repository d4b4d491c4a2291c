"""Potential-based shaping, on a counter whose potential is ten times its count, with a discount of a half."""

from functools import partial

import numpy as np
import pytest

import treadle
from engine import TreadleError
from tests.helpers import Counter
from tests.middleware.reward_models.test_contract import trained
from tests.policies.recipes import brief


def tens(obs, scale: float = 10):
    return scale * (obs[:, 0] + 1)


def added(preset, end, *settings, **own):
    """By the count that a row starts from, what shaping adds to its reward."""
    model = {"type": "shaping", "potential": tens, **own}
    env, settings = partial(Counter, 3, end), (preset, "policy.discount_factor=0.5", *settings)
    shaped, plain = (trained(brief(*settings, reward_model=each), env, 3)[1] for each in (model, "none"))
    pairs = [zip(a.obs[:, 0], a.reward - b.reward, strict=True) for a, b in zip(shaped, plain, strict=True)]
    return [value for _, value in sorted({pair for batch in pairs for pair in batch})]


@pytest.mark.parametrize(
    ("preset", "end", "nstep", "expected"),
    [
        ("dqn", "terminated", 1, [10 - 10, 15 - 20, -30]),
        ("dqn", "truncated", 1, [10 - 10, 15 - 20, 20 - 30]),
        ("dqn", "terminated", 2, [7.5 - 10, -20, -30]),
        ("dqn", "truncated", 2, [7.5 - 10, 10 - 20, 20 - 30]),
    ],
)
def test_only_the_potentials_at_a_windows_two_ends_are_left(preset, end, nstep, expected):
    assert added(preset, end, f"policy.nstep={nstep}") == expected


def test_a_learner_that_does_not_bootstrap_gets_no_potential_at_a_time_limit():
    assert added("pg", "truncated") == [0, -5, -30]
    assert added("pg", "truncated", bootstraps=True) == [0, -5, -10]


def test_its_kwargs_reach_the_function():
    assert added("pg", "terminated", potential={"type": tens, "kwargs": {"scale": 2}}) == [0, -1, -6]


def wide(obs):
    return obs


def unbounded(obs):
    return np.where(obs[:, 0] == 3, np.inf, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "shaping needs `potential`"),
        ([f"reward_model.potential={__name__}:wide"], r"one number for each \(got shape \[\d+, 4\]"),
        ([f"reward_model.potential={__name__}:tens", "reward_model.potential.kwargs.scal=1"], "Did you mean"),
        ([f"reward_model.potential={__name__}:tens", "policy.bonus_head={}"], "spoils shaping"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(TreadleError, match=message):
        treadle.train("ppo", "run.compile=false", "reward_model.type=shaping", *settings, progress=False)


def test_a_potential_need_not_be_finite_after_a_termination():
    assert added("pg", "terminated", potential=unbounded) == [0, 0, 0]
