"""A2C, A3C, IMPALA and APPO on hand-worked numbers, at gamma 0.5."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from engine import ConfigError
from engine.data.batch import to_tensors
from engine.data.columns import select
from policies import A2CPolicy, A3CPolicy, APPOPolicy, IMPALAPolicy
from policies.losses.policy_gradient import target_ratio
from tests.helpers import episode, joined, listed
from tests.policies.batches import THREE, VECTOR, random_batch
from tests.policies.test_algorithms import linear, set_line

ALL = [A2CPolicy, A3CPolicy, IMPALAPolicy, APPOPolicy]
ENTROPY = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)


def logits(chance):
    """Those that give action 0 this chance."""
    return [math.log(chance), math.log(1 - chance)]


def worked(policy_class, **cfg):
    """It takes action 0 one time in four, and values the observations 0, 1 and 2 at 2, 6 and 10."""
    policy = linear(policy_class, **cfg)
    set_line(policy.model.actor, logits(0.25))
    set_line(policy.model.critic, [2], weight=4)
    return policy


def acted(policy, rewards, *chances):
    """Rows in which action 0 was taken, with these chances."""
    return policy.postprocess_trajectory(episode(rewards, behaviour=np.float32([logits(each) for each in chances])))


@pytest.mark.parametrize(("end", "advantages"), [("truncated", [2.25, 1]), ("terminated", [1, -4]), (None, [2.25, 1])])
def test_a2c_advantages_at_each_kind_of_end(end, advantages):
    rows = joined(episode([1, 2], end), *[episode([500], start=30)] * bool(end))
    batch = worked(A2CPolicy, gae_lambda=0.5).postprocess_trajectory(rows)
    assert listed(batch, "advantage")[:2] == advantages
    assert listed(batch, "value_target")[:2] == [advantages[0] + 2, advantages[1] + 6]


@pytest.mark.parametrize("policy_class", [A2CPolicy, A3CPolicy])
def test_every_term_of_the_a2c_loss(policy_class):
    policy = worked(policy_class)
    gradients, stats = policy.compute_gradients(policy.postprocess_trajectory(episode([1, 2])))  # advantages 2.5, 1
    assert stats["loss"] == pytest.approx(math.log(4) * 1.75 + 0.5 * (2.5**2 + 1) / 2 - 0.01 * ENTROPY)
    assert gradients["model"][-1].item() == pytest.approx(-1.75)  # the critic's bias


def test_every_term_of_the_impala_loss_with_no_gradient_through_vtrace():
    policy = worked(IMPALAPolicy, learn={"entropy_weight": 0})
    # The ratios are 0.5 and 2, so the targets are 3.25 and 7, and the advantages 1.25 and 1.
    gradients, stats = policy.compute_gradients(acted(policy, [1, 2], 0.5, 0.125))
    assert stats["loss"] == pytest.approx(math.log(4) * 1.125 + 0.5 * (1.25**2 + 1) / 2)
    _, actor_bias, _, critic_bias = gradients["model"]
    assert actor_bias.tolist() == pytest.approx([-0.75 * 1.125, 0.75 * 1.125])
    assert critic_bias.item() == pytest.approx(-1.125)


def test_impala_uses_the_learners_values_of_the_moment_and_its_own_clips():
    policy = worked(IMPALAPolicy, vtrace={"rho_clip": 2})
    batch = acted(policy, [1], 0.125)
    set_line(policy.model.critic, [0])
    assert policy.learn_on_batch(batch)["value_loss"] == pytest.approx((2 * 1) ** 2)


def test_the_target_ratio_is_capped():
    current, behaviour, target = torch.tensor([[0.3, 0.3], [0.4, 0.8], [0.25, 0.1]]).log()
    assert target_ratio(current, behaviour, target, torch.tensor(2.0)).tolist() == pytest.approx([1.2, 2 * 0.3 / 0.8])


@pytest.mark.parametrize(
    ("behaviour", "target", "surrogate", "rho"),
    [
        (0.4, 0.25, 1, 0.625),  # the ratio is over the target, not over the behaviour
        (0.25, 0.2, 1.25, 0.8),  # V-trace corrects towards the target, not towards the current policy
        (0.1, 0.125, 1.4, 1),  # a ratio of 2 is clipped
        (0.8, 0.2, 0.625, 0.25),  # behaviour / target is 4, and capped at 2
    ],
)
def test_appo_tells_behaviour_from_target(behaviour, target, surrogate, rho):
    policy = worked(APPOPolicy)
    set_line(policy.target.actor, logits(target))
    set_line(policy.target.critic, [100])  # never read
    stats = policy.learn_on_batch(acted(policy, [1], behaviour))  # the TD error is 2
    assert (stats["policy_loss"], stats["value_loss"]) == pytest.approx((-surrogate * rho * 2, (rho * 2) ** 2), 1e-5)


def test_appo_penalises_the_kl_from_its_target_and_adapts_the_weight():
    policy = worked(APPOPolicy, learn={"kl_target": 0.01})
    set_line(policy.target.actor, logits(0.5))
    stats = policy.learn_on_batch(acted(policy, [1], 0.25))
    kl = 0.5 * math.log(2) + 0.5 * math.log(2 / 3)
    assert stats["loss"] == pytest.approx(-0.5 * 2 + 0.5 * 4 - 0.01 * ENTROPY + 0.2 * kl)
    policy.end_training_pass(stats)
    assert policy.coefs.kl_weight.item() == pytest.approx(0.3)


def test_the_appo_target_is_refreshed_every_fourth_update():
    policy, fresh = APPOPolicy(VECTOR, THREE), []
    for _ in range(9):
        fresh.append(all(map(torch.equal, policy.model.parameters(), policy.target.parameters())))
        policy.learn_on_batch(random_batch(policy))
    assert np.flatnonzero(fresh).tolist() == [0, 4, 8]


@pytest.mark.parametrize("action_space", [THREE, spaces.Box(-0.1, 0.1, (2,))])
def test_behaviour_log_probs_are_those_of_the_weights_that_acted(action_space):
    actor, learner = (IMPALAPolicy(VECTOR, action_space, seed=seed) for seed in (0, 1))
    batch = to_tensors(learner.postprocess_trajectory(random_batch(actor)))
    torch.testing.assert_close(batch.log_prob, actor.distribution(batch.obs).log_prob(batch.action))
    assert not torch.allclose(batch.log_prob, learner.distribution(batch.obs).log_prob(batch.action))


@pytest.mark.parametrize("policy_class", ALL)
def test_gradients_of_whole_streams_average_to_the_batchs(policy_class):
    policy = policy_class(VECTOR, THREE, {"learn": {"grad_clip": None}})
    batch = to_tensors(random_batch(policy, rows=12))
    batch.cut[3] = True
    whole, first, rest = (
        policy.compute_gradients(select(batch, rows))[0]["model"] for rows in (np.s_[:], np.s_[:4], np.s_[4:])
    )
    torch.testing.assert_close(whole, [(4 * a + 8 * b) / 12 for a, b in zip(first, rest, strict=True)])


def test_what_each_algorithm_says_of_lag_and_order():
    said = [(each.tolerates_lag, each.needs_order) for each in ALL]
    assert said == [(False, False), (True, False), (True, True), (True, True)]


@pytest.mark.parametrize("setting", ["epochs", "batch_size"])
def test_a3c_has_no_minibatches(setting):
    with pytest.raises(ConfigError, match=f"policy.learn.{setting}: no such setting"):
        A3CPolicy(VECTOR, THREE, {"learn": {setting: 2}})
