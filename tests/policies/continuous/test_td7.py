"""TD7's update on hand-worked numbers, and its choice of a checkpoint."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from engine import ConfigError, make_batch
from middleware import policy_assessor
from policies import TD7Policy
from policies.continuous.td7 import unit_scale
from tests.policies.batches import VECTOR, observations, random_batch
from tests.policies.continuous.test_continuous import LINE, Known, Line, one_row
from treadle.testing import run_stages

SMALL = {"hidden_sizes": [4], "embedding_size": 2}


def always(body, *outputs):
    with torch.no_grad():
        body.layers[-1].weight.zero_()
        body.layers[-1].bias.copy_(torch.tensor(outputs))


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters()).tolist()


def test_features_are_divided_by_their_mean_size():
    assert unit_scale(torch.tensor([[1.0, -3.0], [0.0, 0.0]])).tolist() == [[0.5, -1.5], [0, 0]]


@pytest.mark.parametrize(
    ("seen", "target"),
    [(None, 1), ((0, 9), 3), ((0, 2), 2), ((5, 9), 3.5)],
    ids=["no range", "within", "above", "below"],
)
def test_td7s_three_losses(seen, target):
    policy = TD7Policy(VECTOR, LINE, {"model": SMALL, "learn": {"learning_rate": 0, "actor_period": 1}})
    model, values = policy.model, np.array([2.5, -1])
    always(model.embedding.of_state, 1.0, -3), always(model.embedding.of_action, 1.5, 0.5)
    for critic, value in zip((*model.critics, *policy.target.critics), (*values, 6.0, 4.0), strict=True):
        always(critic.body, value)
    if seen:
        policy.target.lowest.fill_(seen[0]), policy.target.highest.fill_(seen[1])
    gradients, stats = policy.compute_gradients(row := one_row([0.0]))
    assert stats["embedding/loss"] == (1**2 + 2**2) / 2  # z(s') is (0.5, -1.5)
    assert not gradients["embedding"][3].any()  # nothing flows into z(s'), and z(s, a) here ignores z(s)
    errors = abs(values - target)
    assert stats["critic/loss"] == np.where(errors < 1, errors**2 / 2, errors - 0.5).sum()
    assert (stats["priority"][0], stats["actor/loss"]) == (target + 1, -0.75)
    policy.learn_on_batch(row)
    assert (model.lowest, model.highest) == (target, target)


def test_no_priority_is_below_one():
    policy = TD7Policy(VECTOR, LINE, {"model": SMALL})
    for critic in policy.model.critics:
        always(critic.body, 1.25)
    assert policy.compute_td_error(one_row([0.0])).tolist() == [1]
    assert policy.model.lowest > policy.model.highest  # and that was no update


def test_the_actors_embedding_is_one_period_old_and_the_targets_two():
    policy = TD7Policy(VECTOR, LINE, {"model": SMALL, "learn": {"target_period": 2}})
    model, history = policy.model, [flat(policy.model.embedding)]
    for update in range(1, 6):
        policy.learn_on_batch(random_batch(policy, seed=update))
        history.append(flat(model.embedding))
        copied = update - update % 2
        assert history[-1] != history[-2]
        assert flat(model.actor.embedding) == history[copied]
        assert flat(policy.target.actor.embedding) == history[max(copied - 2, 0)]
        assert update % 2 or policy.target.highest == model.highest


def test_td7_refuses_a_network_of_yours():
    with pytest.raises(ConfigError, match="cannot take your network"):
        TD7Policy(VECTOR, LINE, model=Known([0], Line(0, 1)))


@pytest.mark.parametrize(
    ("cfg", "key"), [({"nstep": 3}, "nstep"), ({"normalize": {"observations": True}}, "normalize")]
)
def test_settings_that_would_change_its_meaning_are_refused(cfg, key):
    with pytest.raises(ConfigError, match=f"{key}.* would"):
        TD7Policy(VECTOR, LINE, cfg)


def test_random_steps_are_no_candidates():
    policy, obs = TD7Policy(VECTOR, LINE, {"model": SMALL}), observations(VECTOR, 1)
    policy.model.next_candidate()
    assert [policy.compute_actions(obs, sigma=0, epsilon=each)[2]["candidate"].item() for each in (1, 0.5)] == [0, 1]


def acts(policy):
    """The actions while exploring and in evaluation, in tenths."""
    obs = observations(VECTOR, 1)
    both = policy.compute_actions(obs, sigma=0, epsilon=0), policy.compute_actions(obs, explore=False)
    return tuple(round(10 * each[0].item()) for each in both)


def assessed(episodes, /, **assessment):
    """`acts` after each episode, which is a return and how many candidates old its player is.

    Episodes come a step at a time. During episode n the actor learns the action n / 10, in one update.
    """
    policy, seen = TD7Policy(VECTOR, LINE, {"model": SMALL, "assessment": assessment}), []

    def collect(ctx):
        (value, lag), last = episodes[ctx.total_step // 2], ctx.total_step % 2 == 1
        by = policy.model.candidates.item() - lag * (not last)
        step = {"reward": value / 2, "terminated": False, "truncated": last, "candidate": by}
        ctx.trajectories = make_batch({name: np.array([[each]]) for name, each in step.items()})
        yield
        seen.extend([acts(policy)] * last)

    def learn(ctx):
        ctx.train_iter = ctx.total_step // 2 + 1
        always(policy.model.actor.body, math.atanh(ctx.train_iter / 10))

    run_stages(collect, policy_assessor(policy), learn, iterations=2 * len(episodes))
    return seen


def test_the_checkpoint_is_the_candidate_with_the_best_episode():
    # The first episode is the actor's own. The fifth is begun by an earlier candidate, and so does not count.
    seen = assessed([(99, 0), (5, 0), (4, 0), (6, 0), (99, 1), (7, 0)])
    assert seen == [(1, 1), (2, 1), (3, 1), (4, 3), (4, 3), (6, 4)]


def test_a_long_assessment_goes_by_its_worst_episode_and_ends_once_that_is_too_bad():
    # The bar of 10 falls to 5. The third candidate's worst is 6, which the fourth misses in its second episode.
    returns = [0, 10, 4, 9, 6, 8, 7, 5.5]
    seen = assessed([(each, 0) for each in returns], short_updates=3, episodes=3, leniency=0.5)
    assert seen == [(1, 1), (2, 1), (3, 1), (3, 1), (3, 1), (6, 3), (6, 3), (8, 3)]
