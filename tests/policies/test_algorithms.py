"""Each algorithm on hand-worked numbers. With no hidden layer and one input, a network is `weight * obs + bias`."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from engine import ConfigError, TreadleError
from policies import DQNPolicy, PGPolicy, PPOPolicy, SimpleQPolicy
from policies.losses.policy_gradient import clipped_surrogate, clipped_value_loss
from policies.losses.temporal_difference import td_error
from tests.helpers import episode, joined, listed
from tests.policies.batches import THREE, VECTOR, random_batch

ONE_INPUT, TWO = spaces.Box(0, 100, (1,)), spaces.Discrete(2)


def linear(policy_class, action_space=TWO, **cfg):
    return policy_class(ONE_INPUT, action_space, {"model": {"hidden_sizes": []}, **cfg})


@torch.no_grad()
def set_line(mlp, bias, weight=0.0):
    mlp.layers[0].weight.fill_(weight)
    mlp.layers[0].bias.copy_(torch.tensor(bias))


def q_policy(policy_class, **cfg):
    policy = linear(policy_class, **cfg)
    set_line(policy.model.body, [1, 2])
    set_line(policy.target.body, [5, 3])
    return policy


@pytest.mark.parametrize(
    ("policy_class", "cfg", "bootstrap"),
    [
        (SimpleQPolicy, {}, 5),
        (DQNPolicy, {"double": False, "dueling": False}, 5),
        (DQNPolicy, {"dueling": False}, 3),
    ],
)
@pytest.mark.parametrize(("end", "discount"), [(None, 0.5), ("truncated", 0.5), ("terminated", 0)])
def test_the_q_target(policy_class, cfg, bootstrap, end, discount):
    errors = q_policy(policy_class, **cfg).compute_td_error(episode([4], end))
    assert errors.tolist() == [4 + discount * bootstrap - 1]


def test_the_q_loss_is_huber_weighted_row_by_row_with_no_gradient_through_the_target():
    policy = q_policy(DQNPolicy, dueling=False)
    batch = episode([0, 3.5], action=np.array([0, 1]), weight=np.float32([1, 0.5]))  # errors 0.5 and 3
    gradients, stats = policy.compute_gradients(batch)
    assert stats["priority"].tolist() == [0.5, 3]
    assert stats["loss"] == (0.125 + 0.5 * 2.5) / 2
    assert gradients["model"][1].tolist() == pytest.approx([-0.5 / 2, -0.5 * 1 / 2])


def test_a_discrete_space_may_start_anywhere():
    policy = q_policy(SimpleQPolicy, action_space=spaces.Discrete(2, start=-1))
    assert policy.compute_actions(np.zeros((1, 1)), explore=False)[0].tolist() == [0]
    assert policy.compute_td_error(episode([0], "terminated", action=np.array([-1]))).tolist() == [-1]


def test_dueling_takes_the_mean_over_actions_and_not_over_the_batch():
    policy = linear(DQNPolicy)
    set_line(policy.model.body, [10, 1, 3], weight=1)
    assert policy.model(torch.tensor([[0.0], [5.0]])).tolist() == [[9, 11], [14, 16]]


def test_the_target_starts_as_a_copy_and_follows_in_environment_steps():
    policy = linear(SimpleQPolicy, learn={"target_period": 100})
    assert all(map(torch.equal, policy.model.parameters(), policy.target.parameters()))
    seen = []
    for step in (50, 99, 104, 199, 200):
        set_line(policy.model.body, [step, 0])
        policy.advance(step)
        seen.append(policy.target.body.layers[0].bias[0].item())
    assert (seen[0] == seen[1] < 2, seen[2:]) == (True, [104, 104, 200])


@pytest.mark.parametrize(("period", "expected"), [(1, [4, 3.25, 2.6875]), (2, [5, 4, 4])])
def test_a_soft_target_follows_in_updates(period, expected):
    learn = {"learning_rate": 0, "target_tau": 0.25, "target_period": period, "target_period_unit": "updates"}
    policy, seen = q_policy(SimpleQPolicy, learn=learn), []
    for _ in range(3):
        policy.learn_on_batch(episode([0]))
        seen.append(policy.target.body.layers[0].bias[0].item())
    assert seen == expected


@pytest.mark.parametrize(("baseline", "advantages"), [(False, [3, 4, 4, 9]), (True, [-2, -1, -1, 4])])
def test_pg_weights_log_probabilities_by_the_reward_to_go(baseline, advantages):
    policy = linear(PGPolicy, learn={"mean_baseline": baseline})
    set_line(policy.model.actor, [0, math.log(3)])
    rows = joined(episode([1, 2, 4], "truncated"), episode([9], "terminated")) | {"action": np.array([0, 0, 0, 1])}
    batch = policy.postprocess_trajectory(rows)
    assert listed(batch, "returns", "advantage") == [[3, 4, 4, 9], advantages]
    expected = -np.mean(np.log([0.25, 0.25, 0.25, 0.75]) * advantages)
    assert policy.learn_on_batch(batch)["loss"] == pytest.approx(expected)


@pytest.mark.parametrize(("end", "advantages"), [("truncated", [2.25, 1]), ("terminated", [1, -4]), (None, [2.25, 1])])
def test_ppo_advantages_at_each_kind_of_end(end, advantages):
    policy = linear(PPOPolicy, gae_lambda=0.5)
    set_line(policy.model.critic, [2], weight=4)  # values 2, 6 and 10
    rows = joined(episode([1, 2], end), *[episode([500], start=30)] * bool(end))
    batch = policy.postprocess_trajectory(rows | {"behaviour": np.zeros((len(rows["reward"]), 2), np.float32)})
    assert listed(batch, "advantage")[:2] == advantages
    assert listed(batch, "value_target")[:2] == [advantages[0] + 2, advantages[1] + 6]


def test_the_bonus_head_runs_across_episodes_and_is_weighted_apart():
    policy = linear(PPOPolicy, gae_lambda=1, bonus_head={"discount_factor": 0.5})
    set_line(policy.model.critic, [0])
    set_line(policy.model.bonus_critic, [0], weight=1)
    rows = joined(episode([1 + 8], "terminated"), episode([2 + 4], "terminated", start=5))
    batch = policy.postprocess_trajectory(rows | {"bonus": np.float32([8, 4]), "behaviour": np.zeros((2, 2))})
    assert listed(batch, "value_target", "bonus_value_target") == [[1, 2], [8 + 7 / 2, 4 + 6 / 2]]
    assert listed(batch, "advantage") == [2 * 1 + 11.5, 2 * 2 + (7 - 5)]


def test_the_surrogate_clips_only_gains():
    ratio = torch.tensor([1.5, 1.5, 0.5, 0.5], requires_grad=True)
    losses = clipped_surrogate(ratio, torch.tensor([1.0, -1, 1, -1]), torch.tensor(0.2))
    assert losses.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8])
    assert torch.autograd.grad(losses.sum(), ratio)[0].tolist() == [0, 1, -1, 0]


def test_value_clipping():
    value, target, old = torch.tensor([[3.0, 3], [4, 0], [1, 1]])
    assert clipped_value_loss(value, target, old, None).tolist() == [1, 9]
    assert clipped_value_loss(value, target, old, torch.tensor(1.0)).tolist() == [4, 9]


def test_every_term_of_the_ppo_loss():
    learn = {"entropy_weight": 0.1, "kl_weight": 2, "standardize_advantages": False}
    policy = linear(PPOPolicy, learn=learn)
    set_line(policy.model.actor, [0, math.log(3)])
    set_line(policy.model.critic, [1])
    columns = {"log_prob": [math.log(0.5)], "advantage": [2.0], "value": [1.0], "value_target": [4.0]}
    stats = policy.learn_on_batch(episode([0], action=[1], behaviour=[[0.0, 0.0]], **columns))
    entropy, kl = -0.25 * math.log(0.25) - 0.75 * math.log(0.75), 0.5 * math.log(2) + 0.5 * math.log(2 / 3)
    assert stats["loss"] == pytest.approx(-1.2 * 2 + 0.5 * 9 - 0.1 * entropy + 2 * kl)


@pytest.mark.parametrize("action_space", [THREE, spaces.Box(-0.1, 0.1, (2,))])
def test_the_first_ppo_ratio_is_one_even_for_actions_beyond_the_box(action_space):
    policy = PPOPolicy(VECTOR, action_space, {"learn": {"standardize_advantages": False}})
    batch = random_batch(policy)
    stats = policy.learn_on_batch(batch)
    assert (stats["policy_loss"], stats["kl"]) == pytest.approx((-batch.advantage.mean().item(), 0), abs=1e-6)


def test_a_leftover_single_row_gives_no_nan():
    policy = PPOPolicy(VECTOR, THREE)
    policy.learn_on_batch(random_batch(policy, rows=1))
    assert all(weight.isfinite().all() for weight in policy.get_weights().values())


def test_the_kl_weight_adapts_once_a_pass():
    policy, weights = linear(PPOPolicy, learn={"kl_target": 0.01}), []
    for kl in (0.021, 0.019, 0.006, 0.004):
        policy.end_training_pass({"kl": kl})
        weights.append(policy.coefs.kl_weight.item())
    assert weights == pytest.approx([0.3, 0.3, 0.3, 0.15])


def test_a_tiny_value_clip_is_warned_of(said):
    random_batch(PPOPolicy(VECTOR, THREE, {"learn": {"value_clip": 1e-4}}))
    assert said("value_clip far below") == [True]


def test_a_column_that_would_broadcast_is_refused():
    with pytest.raises(TreadleError, match=r"'reward': \[3, 1\]"):
        td_error(torch.ones(3), torch.ones(3, 1), torch.ones(3), torch.ones(3))


@pytest.mark.parametrize(
    ("policy_class", "space", "message"),
    [
        (DQNPolicy, VECTOR, "DQNPolicy needs a Discrete.*Box.*Use ppo"),
        (SimpleQPolicy, spaces.MultiBinary(2), "SimpleQPolicy needs a Discrete.*MultiBinary.*Use ppo"),
        (PPOPolicy, spaces.Dict(words=spaces.Text(5)), "cannot hold values of the space Text"),
        (DQNPolicy, spaces.Text(5), "cannot hold values of the space Text"),
        (PPOPolicy, spaces.Box(0, 1, (0,)), "is empty"),
        (PPOPolicy, spaces.Tuple([spaces.Discrete(2, start=2**30)]), "start nearer 0"),
    ],
)
def test_an_action_space_that_the_algorithm_cannot_handle_is_named(policy_class, space, message):
    with pytest.raises(ConfigError, match=message):
        policy_class(VECTOR, space)


def test_a_soft_target_moves_once_for_each_period_that_has_passed():
    policy = q_policy(SimpleQPolicy, learn={"target_tau": 0.25, "target_period": 10})
    policy.advance(30)
    assert policy.target.body.layers[0].bias[0].item() == 2.6875
