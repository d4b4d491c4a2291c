"""TD3+BC and IQL on hand-worked numbers."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from engine import ConfigError
from policies import IQLPolicy, TD3BCPolicy
from tests.policies.batches import VECTOR, observations, random_batch
from tests.policies.continuous.test_continuous import ARM, LINE, Constant, Known, Line, one_row


@pytest.mark.parametrize("scale", [1, 100])
def test_td3_bcs_actor_weighs_value_against_distance_whatever_the_rewards_scale(scale):
    model = Known([math.atanh(0.5)], Line(-6 * scale, 2 * scale), Line(-9 * scale, 0))
    policy = TD3BCPolicy(
        VECTOR, spaces.Box(0, 4, (1,)), {"learn": {"learning_rate": 0, "actor_period": 1}}, model=model
    )
    gradients, stats = policy.compute_gradients(one_row([1.0]))
    # The recorded action is -0.5 in the actor's units. The first critic gives -5 scales, so the weight is 0.5 / scale.
    assert (stats["actor/distance"], stats["actor/loss"]) == pytest.approx((1, 1 + 2.5))
    assert gradients["actor"][0].item() == pytest.approx((2 * 1 - 0.5 * 2) * (1 - 0.5**2))


def with_value(model, value):
    model.value = nn.Sequential(Constant(value), nn.Flatten(0))
    return model


@pytest.mark.parametrize(
    ("value", "side", "weight"), [(1.5, 0.7, math.exp(1.5)), (3, 0.3, math.exp(-3)), (0, 0.7, 100)], ids=str
)
def test_iqls_three_losses(value, side, weight):
    model = with_value(Known([math.atanh(0.5), math.log(0.5)], Line(4, 0), Line(1, 1)), value)
    policy = IQLPolicy(VECTOR, spaces.Box(0, 4, (1,)), {"learn": {"learning_rate": 0}}, model=model)
    with torch.no_grad():  # the targets keep the old values, of which the lower is 2
        model.critics[1].base.fill_(5)
    gradients, stats = policy.compute_gradients(one_row([4.0]))
    assert stats["value/loss"] == pytest.approx(side * (2 - value) ** 2)
    assert gradients["value"][0].item() == pytest.approx(-2 * side * (2 - value))
    # The recorded action, at the bound, is one deviation above the mean.
    assert stats["actor/loss"] == pytest.approx(weight * (0.5 + math.log(0.5 * math.sqrt(2 * math.pi))), rel=1e-5)
    assert len(gradients["actor"]) == 1
    target = 1 + 0.5 * value
    assert stats["critic/loss"] == pytest.approx(((4 - target) ** 2 + (6 - target) ** 2) / 2)
    assert {each.item() for critic in (*model.critics, *policy.target) for each in critic.seen} == {1}


def test_iql_with_discrete_actions():
    model = with_value(Known([0, math.log(3)], Constant(9, 2)), 1)
    policy = IQLPolicy(VECTOR, spaces.Discrete(2, start=5), {"learn": {"learning_rate": 0}}, model=model)
    stats = policy.learn_on_batch(one_row(6))
    losses = [stats[f"{name}/loss"] for name in ("value", "actor", "critic")]
    assert losses == pytest.approx([0.7, -math.exp(3) * math.log(0.75), 0.25])


def test_iql_keeps_its_samples_within_the_bounds_of_nested_actions():
    policy = IQLPolicy(VECTOR, spaces.Dict(arm=ARM, grip=LINE), {"model": {"hidden_sizes": [8]}})
    policy.learn_on_batch(random_batch(policy))
    actions = policy.compute_actions(observations(VECTOR, 200))[0]
    assert np.array([actions.min(0), actions.max(0)]).tolist() == [[0, -1, -1], [10, 3, 1]]


def test_iql_needs_a_value_network():
    with pytest.raises(ConfigError, match=r"needs `value`, a module"):
        IQLPolicy(VECTOR, LINE, model=Known([0, 0], Line(0, 1)))
