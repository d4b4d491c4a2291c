"""TQC, CrossQ, DroQ and SimBa on hand-worked numbers."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from engine import ConfigError, TreadleError
from policies import BatchRenorm, CrossQPolicy, DroQPolicy, SimBaPolicy, TQCPolicy
from policies.continuous.simba import ResidualMLP
from policies.continuous.tqc import quantile_huber_loss
from tests.policies.batches import THREE, VECTOR, random_batch
from tests.policies.continuous.test_continuous import ARM, LINE, Known, Line, one_row

ENTROPY = 0.5 * math.log(2 * math.pi)  # -log π at the mean of a squashed standard normal
STILL = {"temperature": 0.5, "learning_rate": 0}
SMALL = {"hidden_sizes": [8], "critic_hidden_sizes": [8]}


def at_the_mean(action=0.0, **columns):
    return one_row([action], normal=[0], next_normal=[0], **columns)


class Quantiles(nn.Module):
    """Its quantiles are these, plus the action."""

    def __init__(self, *values):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values, dtype=torch.float32))

    def forward(self, obs, action):
        return self.values + action


def test_the_quantile_huber_loss():
    # The levels are 1/4 and 3/4. The errors to 0.5 are 0.5 and -2.5, and those to 4 are 4 and 1.
    quantiles = torch.tensor([[[0.0, 3.0]]], requires_grad=True)
    loss = quantile_huber_loss(quantiles, torch.tensor([[0.5, 4.0]]))
    assert loss.tolist() == [(0.125 / 4 + 2 / 4 + 3.5 / 4 + 0.5 * 3 / 4) / 4]
    assert torch.autograd.grad(loss, quantiles)[0].tolist() == [[[-(0.5 + 1) / 4 / 4, (1 / 4 - 3 / 4) / 4]]]


def test_tqc_drops_the_highest_of_the_pooled_quantiles_and_its_actor_drops_none():
    cfg = {"quantiles": 2, "dropped_quantiles": 1, "learn": STILL}
    policy = TQCPolicy(VECTOR, LINE, cfg, model=Known([0, 0], Quantiles(20, 10), Quantiles(4, 0)))
    gradients, stats = policy.compute_gradients(at_the_mean(weight=0.5))
    # Both that are dropped are the first critic's. The targets are 1.23 and 3.23, so every error is beyond 1 but one.
    assert stats["critic/next_value"] == pytest.approx(2 + 0.5 * ENTROPY)
    high = 1 + 0.5 * (4 + 0.5 * ENTROPY)
    expected = [[3 / 4 * 2, 1 / 4 * 2], [3 / 4 * (1 + 4 - high), -3 / 4 * 2]]
    assert np.array(gradients["critic"]) == pytest.approx(0.5 * np.array(expected) / 8)
    assert stats["priority"][0] == pytest.approx((15 - 2) / 2)  # the mean target lies between the critics' means
    assert stats["actor/loss"] == pytest.approx(-8.5 - 0.5 * ENTROPY)


def test_tqc_refuses_a_critic_of_one_value():
    with pytest.raises(TreadleError, match=r"should return \[batch, 25\] \(policy.quantiles\), not \[1\]"):
        TQCPolicy(VECTOR, LINE, model=Known([0, 0], Line(0, 1))).learn_on_batch(at_the_mean())


@pytest.mark.parametrize(
    ("warmup", "running", "outputs", "stretch"),
    [
        (1, (2, 1), [-1, 1], 1),
        (0, (2, 1), [-1, 3], 2),
        (0, (-9, 0.25), [2, 8], 3),
        (0, (99, 100), [-16 / 3, -14 / 3], 1 / 3),
    ],
    ids=["warming up", "as the running statistics", "limited above", "limited below"],
)
def test_batch_renormalisation(warmup, running, outputs, stretch):
    """The batch has mean 3 and deviation 2."""
    norm, rows = BatchRenorm(1, momentum=0.25, warmup=warmup), torch.tensor([[1.0], [5.0]], requires_grad=True)
    norm.eps = 0
    norm.running_mean.fill_(running[0]), norm.running_var.fill_(running[1])
    assert norm.eval()(rows).flatten().tolist() == pytest.approx((np.array([1, 5]) - running[0]) / running[1] ** 0.5)
    got = norm.train()(rows).flatten()
    assert got.tolist() == pytest.approx(outputs)
    assert (got[1] - got[0]).item() == pytest.approx(2 * stretch)
    # Two rows are always one deviation from their mean, so no gradient is left, as it would be with fixed statistics.
    assert torch.autograd.grad(got[0], rows)[0].abs().max() < 1e-6
    moved = [0.75 * running[0] + 0.75, 0.75 * running[1] + 1]
    assert [norm.running_mean.item(), norm.running_var.item()] == pytest.approx(moved)


def test_the_actor_is_judged_by_the_running_statistics_of_your_own_critics_too():
    class Normed(Line):
        def __init__(self):
            super().__init__(1, 1)
            self.norm = BatchRenorm(1, momentum=0.25, warmup=0)

        def forward(self, obs, action):
            modes.append(self.norm.training)
            return super().forward(obs, action)

    modes = []
    model = Known([0, 0], Normed(), Line(2, 2))
    CrossQPolicy(VECTOR, LINE, {"learn": {"actor_period": 1}}, model=model).compute_gradients(at_the_mean(0.5))
    assert modes == [True, False]


def test_crossq_bootstraps_from_its_own_critics_in_one_joint_batch():
    model = Known([math.atanh(0.5), 0], Line(4, 0), Line(2, 2))
    policy = CrossQPolicy(VECTOR, LINE, {"learn": STILL}, model=model)
    gradients, stats = policy.compute_gradients(at_the_mean(-0.5))
    assert [each.tolist() for each in model.critics[1].seen] == [[[-0.5], [pytest.approx(0.5)]]]
    target = 1 + 0.5 * (3 + 0.5 * (ENTROPY + math.log(0.75)))  # by the second critic
    assert stats["critic/loss"] == pytest.approx(((4 - target) ** 2 + (1 - target) ** 2) / 2)
    expected = [4 - target, -0.5 * (4 - target), 1 - target, -0.5 * (1 - target)]  # none through the target
    assert [each.item() for each in gradients["critic"]] == pytest.approx(expected)
    assert not policy.targets


def test_each_of_crossqs_networks_counts_only_the_batches_that_train_it():
    policy = CrossQPolicy(VECTOR, ARM, {"model": SMALL})
    updates = [policy.learn_on_batch(random_batch(policy)) for _ in range(3)]
    assert [("actor/loss" in stats, "temperature/loss" in stats) for stats in updates[1:]] == [(0, 0), (1, 1)]
    counts = {name: each.item() for name, each in policy.get_weights().items() if name.endswith("tracked")}
    assert [(name[:5], count) for name, count in counts.items()] == [("actor", 1)] * 2 + [("criti", 3)] * 4


def test_droqs_target_takes_the_lowest_critic_and_its_actor_their_mean():
    cfg = {"learn": {**STILL, "actor_period": 1}}
    stats = DroQPolicy(VECTOR, LINE, cfg, model=Known([0, 0], Line(3, 0), Line(2, 1))).learn_on_batch(at_the_mean())
    assert (stats["critic/next_value"], stats["actor/loss"]) == pytest.approx((2 + ENTROPY / 2, -2.5 - ENTROPY / 2))


def test_each_update_draws_its_own_target_critics():
    cfg = {"critics": 3, "target_critics": 2, "backup_entropy": False, "learn": STILL}
    policy = DroQPolicy(VECTOR, LINE, cfg, model=Known([0, 0], Line(3, 0), Line(1, 0), Line(2, 0)), seed=0)
    batch = random_batch(policy, rows=4)
    values = [policy.learn_on_batch(batch)["critic/next_value"] for _ in range(60)]
    assert set(values) == {1, 2}
    assert values.count(2) == pytest.approx(20, abs=10)  # of the three pairs, one lacks the lowest


def test_droqs_critics_and_their_targets_drop_units_and_its_actor_is_plain():
    policy = DroQPolicy(VECTOR, LINE, {"model": {"hidden_sizes": [64], "dropout": 0.5}})
    policy.learn_on_batch(random_batch(policy))
    obs, action = torch.ones(1, 3), torch.ones(1, 1)
    assert [each(obs, action) != each(obs, action) for each in (*policy.model.critics, *policy.target)] == [True] * 4
    assert [type(each) for each in policy.model.critics[0].body.activations[0].norm] == [nn.Dropout, nn.LayerNorm]
    assert not any(isinstance(each, nn.Dropout | nn.LayerNorm) for each in policy.model.actor.modules())


def test_simbas_block_adds_a_function_of_the_normalised_features_to_them():
    network = ResidualMLP([3, 3, 1], "relu")
    weights = torch.eye(3), torch.eye(12, 3), torch.ones(3, 12) * torch.tensor([[2], [0], [0]]), torch.eye(1, 3)
    for layer, weight in zip((each for each in network.modules() if type(each) is nn.Linear), weights, strict=True):
        assert layer.weight.shape == weight.shape
        layer.weight.data = weight
    # The block sees (-1, 0, 1) * √1.5, and adds twice the last to the first.
    summed = np.array([2 * math.sqrt(1.5), 10, 20])
    assert network(torch.tensor([[0.0, 10, 20]])).item() == pytest.approx((summed[0] - summed.mean()) / summed.std())


def test_simbas_deviation_is_bounded_by_a_tanh_and_its_target_entropy_is_half_of_sacs():
    policy = SimBaPolicy(VECTOR, ARM, {"learn": STILL}, model=Known([0, 0, 0, 99], Line(0, 1)))
    gradients, stats = policy.compute_gradients(one_row([5, 1], normal=[0, 0], next_normal=[0, 0]))
    assert stats["actor/entropy"] == pytest.approx(entropy := 2 * ENTROPY - 4 + 2, abs=1e-6)
    assert gradients["temperature"][0].item() == pytest.approx(entropy + 1)


@pytest.mark.parametrize(
    ("policy_class", "space", "cfg", "message"),
    [
        *((each, THREE, {}, r"Discrete\(3\) is not a Box") for each in (TQCPolicy, CrossQPolicy, DroQPolicy)),
        (TQCPolicy, LINE, {"quantiles": 2}, "leaves none of a critic's 2 quantiles"),
        (CrossQPolicy, LINE, {"model": SMALL, "learn": {"target_tau": 1}}, "has no target network"),
        (CrossQPolicy, LINE, {"model": {"norm": "layer", "renorm_warmup": 1}}, "renorm_warmup would have no effect"),
        (SimBaPolicy, LINE, {"model": {"hidden_sizes": [8, 4]}}, "its numbers should be equal"),
        (DroQPolicy, LINE, {"target_critics": 3}, "more than the 2 critics"),
    ],
)
def test_refusals(policy_class, space, cfg, message):
    with pytest.raises(ConfigError, match=message):
        policy_class(VECTOR, space, cfg)
