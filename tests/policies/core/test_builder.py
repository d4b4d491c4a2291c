import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

from engine import ConfigError, TreadleError, checkpoint, task
from engine.data.batch import to_tensors
from policies import DQNPolicy, EpsilonGreedy, Loss, PGPolicy, Phase, PPOPolicy, SimpleQPolicy, build_policy
from policies.core.defaults import HOOKS
from tests.helpers import episode, joined, listed
from tests.policies.batches import THREE, VECTOR, observations, random_batch


def reward_loss(policy, batch):
    return -(policy.distribution(batch.obs).log_prob(batch.action) * batch.reward).mean()


class TwoNumbers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.unused = (nn.Parameter(torch.ones(())) for _ in range(3))


def two_phases(policy):
    model = policy.model
    return [
        Phase("first", lambda policy, batch: model.a**2, [model.a, model.unused], torch.optim.SGD),
        Phase("second", lambda policy, batch: model.a * model.b, [model.b], torch.optim.SGD, "second_rate", every=2),
    ]


Phased = build_policy(
    "Phased",
    make_model=lambda policy: TwoNumbers(),
    optimizer_fn=two_phases,
    defaults={"learn": {"learning_rate": 0.25, "second_rate": 1.0}},
)
FromLoss = build_policy("FromLoss", loss_fn=reward_loss)
ALL = [PGPolicy, PPOPolicy, SimpleQPolicy, DQNPolicy, FromLoss]


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def test_hooks_run_in_order():
    calls = []

    def recorded(name):
        def hook(policy, *args):
            calls.append(name)
            usual = {"loss_fn": reward_loss, "apply_gradients_fn": lambda policy, opt, grads: opt.step(grads)}
            return (usual.get(name) or getattr(HOOKS, name) or (lambda *args: {}))(policy, *args)

        return hook

    building = ["validate_spaces", "before_init", "make_model", "before_loss_init", "optimizer_fn", "after_init"]
    acting = ["action_sampler_fn", "extra_action_out_fn", "postprocess_fn"]
    learning = ["stats_fn", "loss_fn", "grad_stats_fn", "gradients_fn", "apply_gradients_fn", "after_training_pass"]
    policy = build_policy("Recorded", **{name: recorded(name) for name in building + acting + learning})(VECTOR, THREE)
    policy.end_training_pass(policy.learn_on_batch(random_batch(policy, rows=1)))
    assert calls == building + acting + learning


def test_extra_columns_and_stats_come_through():
    policy = FromLoss.with_updates(
        extra_action_out_fn=lambda policy, step, sampled: {"logp": sampled.distribution.log_prob(sampled.action)},
        stats_fn=lambda policy, batch: {"mean_logp": batch.logp.mean()},
    )(VECTOR, THREE)
    assert policy.learn_on_batch(random_batch(policy))["mean_logp"] == pytest.approx(-np.log(3), abs=0.01)
    assert FromLoss.hooks.stats_fn is None


def test_a_postprocessor_sees_one_fragment_of_one_episode_and_the_other_agents():
    def totals(policy, batch, others):
        return {"total": torch.full_like(batch.reward, batch.reward.sum() + others["partner"])}

    rows = joined(episode([1, 2], "terminated"), episode([10], "truncated"), episode([100]), episode([1000, 2000]))
    policy = FromLoss.with_updates(postprocess_fn=totals)(VECTOR, THREE)
    batch = policy.postprocess_trajectory(rows | {"cut": np.isin(np.arange(6), [3, 5])}, {"partner": 0.5})
    assert listed(batch, "total") == [3.5, 3.5, 10.5, 100.5, 3000.5, 3000.5]


def test_phases_run_in_order_each_at_its_own_rate_and_period():
    policy, seen = Phased(VECTOR, THREE), []
    for _ in range(2):
        stats = policy.learn_on_batch(episode([0]))
        seen.append([policy.model.a.item(), policy.model.b.item(), policy.model.unused.item(), "second/loss" in stats])
    assert seen == [[0.5, 1, 1, False], [0.25, 0.75, 1, True]]


@pytest.mark.parametrize("policy_class", [*ALL, Phased])
def test_computing_then_applying_gradients_equals_learning(policy_class):
    learner, computer, applier = (policy_class(VECTOR, THREE, seed=1) for _ in range(3))
    for seed in range(4):
        batch = episode([0]) if policy_class is Phased else random_batch(learner, seed=seed)
        before = computer.get_weights()
        gradients, stats = computer.compute_gradients(batch)
        assert same(before, computer.get_weights())
        for copy in (applier, computer):
            copy.apply_gradients(gradients)
        assert learner.learn_on_batch(batch)["first/loss" if policy_class is Phased else "loss"] in stats.values()
        assert same(learner.get_weights(), applier.get_weights())
        assert not same(before, applier.get_weights())


def test_adam_and_clipping_match_torchs():
    cfg = {"learn": {"grad_clip": 0.05, "learning_rate": [[0, 0.01], [10, 0.001]], "adam_epsilon": 1e-4}}
    ours, theirs = (FromLoss(VECTOR, THREE, cfg, seed=0) for _ in range(2))
    adam = torch.optim.Adam(theirs.model.parameters(), eps=1e-4)
    for step in range(10):
        batch = random_batch(ours, seed=step)
        adam.param_groups[0]["lr"] = 0.01 - 0.0009 * step
        adam.zero_grad()
        reward_loss(theirs, to_tensors(batch)).backward()
        norm = nn.utils.clip_grad_norm_(theirs.model.parameters(), 0.05)
        adam.step()
        ours.advance(step)
        assert ours.learn_on_batch(batch)["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        assert norm > 0.05
    torch.testing.assert_close(ours.get_weights(), theirs.get_weights())


def test_an_update_fn_takes_the_place_of_gradients():
    def add_rewards(policy, batch):
        policy.model.a.data += batch.reward.sum()
        return {"a": policy.model.a.detach()}

    policy = build_policy("Counting", make_model=lambda policy: TwoNumbers(), update_fn=add_rewards)(VECTOR, THREE)
    assert policy.learn_on_batch(episode([2, 3])) == {"a": 6}
    with pytest.raises(TreadleError, match="no gradients"):
        policy.compute_gradients(episode([1]))


@pytest.mark.parametrize("policy_class", ALL)
def test_a_saved_policy_carries_on_exactly(policy_class, tmp_path):
    def practise(policy, steps):
        for step in steps:
            policy.advance(200 * step)
            policy.learn_on_batch(random_batch(policy, seed=step))
        return policy.get_weights()

    cfg = {"learn": {"learning_rate": [[0, 0.01], [2000, 0]]}}
    original, restored = (policy_class(VECTOR, THREE, cfg, seed=seed) for seed in (0, 1))
    practise(original, range(4))
    state = original.state_dict()
    expected = practise(original, range(3, 7))
    restored.load_state_dict(checkpoint.load(checkpoint.save(tmp_path, 0, state)))
    assert same(practise(restored, range(3, 7)), expected)


def test_weights_depend_on_the_seed_alone():
    def weights(seed, node):
        with task.start({"seed": seed}):
            task.router.node_id = node
            torch.rand(node)
            return PPOPolicy(VECTOR, THREE).get_weights()

    assert same(weights(0, node=0), weights(0, node=5))
    assert not same(weights(0, node=0), weights(1, node=0))


def test_params_stand_in_for_the_weights_during_one_call():
    first, second = (DQNPolicy(VECTOR, THREE, seed=seed) for seed in (0, 1))
    obs = observations(VECTOR, 200)

    def greedy(policy, **options):
        return policy.compute_actions(obs, explore=False, **options)[0].tolist()

    own = greedy(first)
    assert greedy(first, params=second.get_weights()) == greedy(second) != own == greedy(first)


def test_acting_never_sees_half_of_new_weights():
    policy = PPOPolicy(VECTOR, THREE)
    versions = [PPOPolicy(VECTOR, THREE, seed=seed) for seed in (1, 2)]
    obs, stop = observations(VECTOR, 1), threading.Event()

    def logits(actor):
        return tuple(actor.compute_actions(obs)[2]["behaviour"][0])

    def swap():
        while not stop.is_set():
            for version in versions:
                policy.set_weights(version.get_weights())

    policy.set_weights(versions[0].get_weights())
    thread = threading.Thread(target=swap)
    thread.start()
    seen, changes, deadline = [logits(policy)], 0, time.monotonic() + 60
    while changes < 20 and time.monotonic() < deadline:
        seen.append(logits(policy))
        changes += seen[-1] != seen[-2]
    stop.set()
    thread.join()
    assert set(seen) == set(map(logits, versions))


def test_weights_that_do_not_fit_change_nothing():
    policy, other = DQNPolicy(VECTOR, THREE), DQNPolicy(VECTOR, THREE, {"dueling": False}, seed=9)
    before = policy.get_weights()
    with pytest.raises(TreadleError, match="do not fit"):
        policy.set_weights(other.get_weights())
    assert same(before, policy.get_weights())


def test_a_users_module_trains_and_has_dropout_off_while_acting():
    model = nn.Sequential(nn.Linear(3, 16), nn.Dropout(0.5), nn.Linear(16, 3))
    policy, obs = DQNPolicy(VECTOR, THREE, model=model), observations(VECTOR, 200)
    before = model[0].weight.clone()
    policy.learn_on_batch(random_batch(policy))
    assert model.training
    assert not torch.equal(before, model[0].weight)
    assert policy.compute_actions(obs, explore=False)[0].tolist() == policy.compute_actions(obs, epsilon=0)[0].tolist()


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"loss_fn": lambda policy, batch: batch.advantages}, "no column 'advantages'"),
        ({"loss_fn": lambda policy, batch: policy.model(batch.obs)}, r"scalar tensor \(got \[32, 3\]\)"),
        ({"loss_fn": lambda policy, batch: reward_loss(policy, batch).detach()}, "would train nothing"),
        ({"loss_fn": lambda policy, batch: reward_loss(policy, batch) / 0}, "loss is -?inf at update 1"),
        ({"loss_fn": lambda policy, batch: Loss(reward_loss(policy, batch), {"r": batch.reward})}, "stat 'r'"),
        ({"loss_fn": None}, "needs either a loss_fn"),
        ({"los_fn": reward_loss}, "no hook 'los_fn'. Did you mean 'loss_fn'"),
        ({"batch_multiple": 5}, "multiple of 5 rows, and got 32"),
        ({"make_model": lambda policy: nn.Linear(3, 2)}, r"should return \[batch, 3\], not \[32, 2\]"),
    ],
)
def test_mistakes_are_named(hooks, message):
    def build_and_learn():
        policy = FromLoss.with_updates(**hooks)(VECTOR, THREE)
        policy.learn_on_batch(random_batch(policy))

    with pytest.raises(TreadleError, match=message):
        build_and_learn()


def test_settings_are_checked_with_their_full_path():
    with pytest.raises(ConfigError, match="policy.learn.secnd_rate: no such setting. Did you mean 'second_rate'"):
        Phased(VECTOR, THREE, {"learn": {"secnd_rate": 1}})
    with pytest.raises(ConfigError, match="needs a method value"):
        PPOPolicy(VECTOR, THREE, model=nn.Linear(3, 3))
    with pytest.raises(TreadleError, match="no exploration setting 'epsilon'"):
        PPOPolicy(VECTOR, THREE).compute_actions(observations(VECTOR, 1), epsilon=0.1)


def test_a_policy_that_missed_the_tasks_settings_is_refused():
    early = PPOPolicy(VECTOR, THREE)
    with task.start({"seed": 3}), pytest.raises(ConfigError, match="built before the task started"):
        early.prepare()


def test_a_coefficient_can_be_set_and_may_be_a_whole_number():
    policy = FromLoss.with_updates(defaults={"learn": {"scale": 2}})(VECTOR, THREE)
    before = policy.get_weights()
    policy.coefs.learning_rate = 0
    policy.learn_on_batch(random_batch(policy))
    assert same(before, policy.get_weights())
    assert policy.coefs.scale.item() == 2


def test_a_q_learner_can_be_built_from_public_parts_or_given_another_network():
    def loss(policy, batch):
        return (policy.distribution(batch.obs).value(batch.action) - batch.reward).square().mean()

    options = {"action_distribution": EpsilonGreedy, "defaults": {"explore": {"epsilon": 1.0}}}
    own = build_policy("Own", trains_on="replay", loss_fn=loss, **options)
    for policy_class in (own, DQNPolicy.with_updates(make_model=lambda policy: nn.Linear(3, 3))):
        policy = policy_class(VECTOR, THREE)
        assert policy.learn_on_batch(random_batch(policy))["loss"] > 0
        assert set(policy.compute_actions(np.zeros((99, 3), np.float32))[0]) == {0, 1, 2}


def test_errors_are_computed_without_touching_running_statistics():
    policy = DQNPolicy(VECTOR, THREE, model=nn.BatchNorm1d(3))
    batch = random_batch(policy)
    policy.learn_on_batch(batch)
    before = policy.get_weights()
    policy.compute_td_error(batch)
    assert same(before, policy.get_weights())
