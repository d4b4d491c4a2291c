"""DQN's distributional and noisy switches."""

import math
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import treadle
from engine import ConfigError
from policies import DQNPolicy
from policies.losses.distributional import projected_target
from policies.networks.noisy import NoisyLinear, draw_factors
from tests.helpers import episode
from tests.policies.batches import THREE, VECTOR, observations, random_batch
from tests.policies.recipes import Strict, brief, briefly_trained
from treadle.envs import BitFlip

ONE_INPUT, TWO = spaces.Box(0, 9, (1,)), spaces.Discrete(2)
SMALL_SUPPORT = {"atoms": 3, "low": -1, "high": 1}


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0, 1, [0.2, 0.3, 0.5]),  # every mass lands exactly on an atom
        (1, 1, [0, 0.2, 0.8]),  # and here the last is clamped
        (0.25, 0.5, [0.05, 0.15 + 0.225 + 0.125, 0.075 + 0.375]),  # moved to -0.25, 0.25 and 0.75
        (0.25, 0, [0, 0.75, 0.25]),
        (-7, 0.9, [1, 0, 0]),
    ],
)
def test_projection(reward, discount, expected):
    probabilities = torch.tensor([[0.2, 0.3, 0.5]], requires_grad=True)
    target = projected_target(probabilities, torch.linspace(-1, 1, 3), torch.tensor([reward]), torch.tensor([discount]))
    assert (target[0].tolist(), target.requires_grad) == (pytest.approx(expected), False)


def with_distributions(online, target, space=ONE_INPUT, **cfg):
    """A policy whose networks give each action these probabilities of -1, 0 and 1, whatever they observe."""
    cfg = {"dueling": False, "distributional": SMALL_SUPPORT, "model": {"hidden_sizes": []}, **cfg}
    policy = DQNPolicy(space, TWO, cfg)
    for network, probabilities in ((policy.model, online), (policy.target, target)):
        network.body.layers[0].weight.data.zero_()
        network.body.layers[0].bias.data.copy_(torch.tensor(probabilities).log().ravel())
    return policy


ONLINE = [[0.5, 0.25, 0.25], [0.25, 0.25, 0.5]]  # means -0.25 and 0.25
TARGET = [[0.1, 0.1, 0.8], [0.6, 0.2, 0.2]]  # means 0.7 and -0.4


@pytest.mark.parametrize(("double", "next_value", "bits"), [(True, -0.4, 1.4), (False, 0.7, 1.9)])
def test_the_loss_and_priority_are_the_cross_entropy_with_the_chosen_actions_distribution(double, next_value, bits):
    # Action 0's probabilities cost 1, 2 and 2 bits.
    stats = with_distributions(ONLINE, TARGET, double=double).learn_on_batch(
        episode([0], gamma=1, weight=np.float32([0.5]))
    )
    assert (stats["q"], stats["next_value"]) == pytest.approx((-0.25, next_value))
    assert (*stats["priority"], stats["loss"]) == pytest.approx((bits * math.log(2), bits * math.log(2) / 2))


@pytest.mark.parametrize(("double", "mask", "next_value"), [(True, [1, 0], 0.7), (False, [0, 1], -0.4)])
def test_a_masked_actions_distribution_is_never_the_target(double, mask, next_value):
    space = spaces.Dict(observation=ONE_INPUT, action_mask=spaces.MultiBinary(2))
    rows = episode([0])
    rows.update({name: {"observation": rows[name], "action_mask": np.int8([mask])} for name in ("obs", "next_obs")})
    stats = with_distributions(ONLINE, TARGET, space, double=double).learn_on_batch(rows)
    assert stats["next_value"] == pytest.approx(next_value)


def test_dueling_centres_each_atom_over_the_allowed_actions():
    space = spaces.Dict(observation=ONE_INPUT, action_mask=spaces.MultiBinary(3))
    model = DQNPolicy(space, THREE, {"distributional": {"atoms": 2}, "model": {"hidden_sizes": []}}).model
    model.body.layers[0].weight.data.zero_()
    model.body.layers[0].bias.data.copy_(torch.tensor([10, 20, 1, 2, 3, 8, 99, 99]))
    logits = model.logits({"observation": torch.zeros(1, 1), "action_mask": torch.tensor([[1, 1, 0]])})
    assert logits[0, :2].tolist() == [[9, 17], [11, 23]]


@pytest.mark.parametrize(("rewards", "share"), [([1, -1], 0), ([0, 5], 0.5), ([-5, -5], 1)])
def test_returns_outside_the_support_are_counted_and_warned_of_once(rewards, share, said, monkeypatch):
    monkeypatch.setattr("policies.q_learning.dqn._SETTLING_UPDATES", 2)
    policy = with_distributions(ONLINE, TARGET)
    for update in range(3):
        stats = policy.learn_on_batch(episode(rewards, gamma=0))
        policy.end_training_pass(stats)
        assert stats["outside_support"] == share
        assert said("outside its support, [-1, 1]") == [True] * (share > 0 and update > 0)


def test_a_noisy_layer_is_a_plain_one_with_factorised_noise_in_its_weights():
    layer = NoisyLinear(4, 2, scale=0.5)
    assert {*layer.weight_sigma.ravel().tolist(), *layer.bias_sigma.tolist()} == {0.25}
    layer.weight.data.fill_(1)
    layer.bias.data.zero_()
    layer.weight_sigma.data[1] = torch.tensor([1, 2, 3, 4])
    features, factors = torch.tensor([[1.0, 1, 0, 2]] * 2), torch.tensor([[1.0, -2, 5, 3, 2, -1], [0] * 6])
    # 4 + 2 * (0.25 * (1 - 2 + 6) + 0.25), and 4 - (1 - 4 + 24 + 0.25)
    assert layer(features, factors).tolist() == [[7, -17.25], [4, 4]]
    assert layer(features, factors[:1]).tolist() == [[7, -17.25]] * 2
    assert layer(features).tolist() == [[4, 4]] * 2


def test_factors_are_signed_square_roots_of_normal_draws():
    factors = draw_factors(np.random.default_rng(0), 3, 5)
    assert factors * abs(factors) == pytest.approx(np.random.default_rng(0).standard_normal((3, 5), np.float32))


def test_each_action_has_its_own_noise_and_evaluation_has_none():
    policy, obs = DQNPolicy(VECTOR, THREE, {"noisy": True}, seed=0), observations(VECTOR, 1).repeat(100, 0)
    first, second = (policy.compute_actions(obs)[0].tolist() for _ in range(2))
    assert (len(set(first)), first != second) == (3, True)
    greedy = policy.compute_actions(obs, explore=False)[0].tolist()
    policy.set_weights({name: each * ("sigma" not in name) for name, each in policy.get_weights().items()})
    assert policy.compute_actions(obs)[0].tolist() == greedy


@pytest.mark.parametrize("distributional", [False, True])
def test_each_pass_of_each_update_has_its_own_noise_and_trains_sigma(distributional):
    policy, seen = DQNPolicy(VECTOR, THREE, {"noisy": True, "distributional": distributional}), []
    batch, before = random_batch(policy), policy.get_weights()
    for network in (policy.model, policy.target):
        network.body.register_forward_pre_hook(lambda _, given: seen.append(given[1].sum().item()))
    for _ in range(2):
        policy.learn_on_batch(batch)
    assert len(set(seen)) == len(seen) == 6
    assert not any(torch.equal(weight, before[name]) for name, weight in policy.get_weights().items())


@pytest.mark.parametrize(
    ("setting", "epsilon"), [("seed=0", 0), ("policy.explore.epsilon=0.3", 0.3), ("policy.noisy=false", 1)]
)
def test_noise_takes_the_place_of_epsilon_unless_one_is_given(setting, epsilon):
    assert DQNPolicy(VECTOR, THREE, treadle.load_config("dqn", "policy.noisy=true", setting).policy).exploration(0) == {
        "epsilon": epsilon
    }


def test_a_given_epsilon_acts_beside_the_noise():
    policy = DQNPolicy(VECTOR, THREE, {"noisy": True, "noise_scale": 1e-9, "explore": {"epsilon": 1}})
    assert len(set(policy.compute_actions(observations(VECTOR, 1).repeat(100, 0))[0])) == 3


@pytest.mark.parametrize(
    ("cfg", "model", "message"),
    [
        ({"distributional": {"low": 10}}, None, r"policy.distributional: low \(10\) should be less than high"),
        ({"distributional": {"atoms": 1}}, None, "policy.distributional.atoms"),
        ({"noise_scale": 0.1}, None, "noise_scale has no effect unless policy.noisy"),
        ({"noisy": True, "epsilon_ladder": 7}, None, "epsilon_ladder has no effect"),
        ({"noisy": True}, nn.Linear(3, 3), "policy.noisy would have no effect.*your own network"),
        ({"distributional": True}, nn.Linear(3, 3), "policy.distributional would have no effect.*your own network"),
    ],
)
def test_mistakes_are_named(cfg, model, message):
    with pytest.raises(ConfigError, match=message):
        DQNPolicy(VECTOR, THREE, cfg, model=model)


def test_the_switches_are_independent():
    env, outcomes = partial(Strict, VECTOR, spaces.Discrete(5, start=-2), masked=True), set()
    for values in product([False, True], repeat=4):
        switches = dict(zip(("double", "dueling", "distributional", "noisy"), values, strict=True))
        cfg = brief("rainbow", "policy.learn.learning_rate=0.1", "reward_model.type=rnd", policy=switches)
        outcomes.add(briefly_trained(cfg, env, iterations=1)[1].ctx.train_output["loss"])
    assert len(outcomes) == 16


def test_rainbow_trains_on_relabelled_goals():
    cfg = brief("rainbow", "her.copies=4", "policy.normalize.observations=false")
    assert briefly_trained(cfg, partial(BitFlip, 3))[1].ctx.train_iter == 4


def test_the_preset_takes_observations_that_cannot_be_normalised():
    policy, task = briefly_trained(brief("rainbow"), partial(Strict, THREE, THREE))
    assert (task.ctx.train_iter > 0, policy.normalizer.statistics) == (True, {})
