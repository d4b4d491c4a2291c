"""CQL on hand-worked numbers."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from policies import CQLPolicy
from tests.policies.batches import VECTOR
from tests.policies.continuous.test_continuous import LINE, Constant, Known, Line, one_row

FROZEN = {"learning_rate": 0, "actor_learning_rate": 0}


def discrete(**settings):
    model = Known([0, 0], Constant(0, math.log(3)))
    return CQLPolicy(VECTOR, spaces.Discrete(2), settings, model=model)


def test_the_discrete_penalty_is_exact_and_the_backup_has_no_entropy():
    gradients, stats = discrete(learn={"conservative_weight": 2}).compute_gradients(one_row(0))
    target = 1 + 0.5 * math.log(3) / 2
    assert stats["critic/gap"] == pytest.approx(math.log(4))
    assert stats["critic/loss"] == pytest.approx(target**2 + 2 * math.log(4))
    assert gradients["critic"][0].tolist() == pytest.approx([-2 * target + 2 * (0.25 - 1), 2 * 0.75])
    assert stats["priority"][0] == pytest.approx(target)


class MeanIsObservation(Known):
    def forward(self, obs):
        return torch.stack([obs[:, 0], 0 * obs[:, 0]], dim=1) + self.values


class LineAboveObservation(Line):
    def forward(self, obs, action):
        return super().forward(obs, action) + 100 * obs[:, 0]


def test_each_proposal_is_scored_at_obs_and_weighted_by_its_own_density():
    model = MeanIsObservation([0, 0], LineAboveObservation(0, 2))
    policy = CQLPolicy(VECTOR, LINE, {"learn": {"action_samples": 1, **FROZEN}}, model=model)
    row = one_row([0.25], uniform_proposals=[[-0.5]], normal_proposals=[[0]], next_normal_proposals=[[0]])
    stats = policy.learn_on_batch({**row, "next_obs": np.float32([[math.atanh(0.5), 0, 0]])})
    peak = 1 / math.sqrt(2 * math.pi)
    total = math.exp(-1) / 0.5 + math.exp(0) / peak + math.exp(1) / (peak / 0.75)
    assert stats["critic/gap"] == pytest.approx(math.log(total) - 0.5)


def test_the_sampled_sum_estimates_the_integral():
    policy = CQLPolicy(VECTOR, LINE, {"learn": {"action_samples": 20_000}}, model=Known([0, 0], Line(0, 1)), seed=0)
    # Each of the 60,000 terms has the mean of the integral of exp(a) over [-1, 1].
    gap = policy.learn_on_batch(one_row([0.0]))["critic/gap"]
    assert gap == pytest.approx(math.log(60_000 * 2 * math.sinh(1)), abs=0.03)


@pytest.mark.parametrize(("target", "sign"), [(1, 1), (2, -1)])
def test_the_lagrangian_weight_rises_while_the_gap_is_above_its_target(target, sign):
    policy = discrete(lagrangian=True, learn={"gap_target": target, "learning_rate": 0.01})
    weights = [policy.learn_on_batch(one_row(0))["critic/conservative_weight"] for _ in range(2)]
    assert weights == pytest.approx([5, 5 * math.exp(sign * 0.01)])  # the gap is ln 4, and Adam's first step its rate


def test_the_actor_clones_during_the_warm_up_and_then_follows_the_critics():
    policy = discrete(cloning_steps=2, learn=FROZEN)
    losses = [policy.learn_on_batch(one_row(0))["actor/loss"] for _ in range(3)]
    assert losses == pytest.approx([0, 0, -math.log(3) / 2 - math.log(2)], abs=1e-6)


def test_an_action_at_the_bound_gives_finite_losses():
    policy = CQLPolicy(VECTOR, spaces.Box(300, 500, (1,)), {"cloning_steps": 1, "model": {"hidden_sizes": [4]}})
    assert np.isfinite([np.sum(value) for value in policy.learn_on_batch(one_row([500])).values()]).all()
    assert nn.utils.parameters_to_vector(policy.model.parameters()).isfinite().all()
