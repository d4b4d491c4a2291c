"""Both the estimate and its uncertainty follow the data, in a run and in a service."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import treadle
from engine import ConfigError, TreadleError
from policies import LinTSPolicy, LinUCBPolicy
from tests.learning.checks import logged
from tests.policies.recipes import Strict
from treadle import Bandit

ONE, TWO_ARMS = spaces.Box(0, 1, (1,)), spaces.Discrete(2, start=-1)


def pulled_three_times(kind):
    """Arm 0, which is action -1, has paid 1 three times in context 1. The policy is a reloaded copy."""
    policy, copy = kind(ONE, TWO_ARMS, seed=0), kind(ONE, TWO_ARMS, seed=1)
    for rows in (1, 2):
        policy.learn_on_batch({"obs": [[1.0]] * rows, "action": [-1] * rows, "reward": [1.0] * rows})
    copy.load_state_dict(policy.state_dict())
    return copy


def scores(policy, obs, alpha):
    return policy.model.scores(policy.model.features(obs), alpha, policy.rng).numpy()


def train(preset, *settings, **overrides):
    quick = ("run.env_steps=40", "run.log_every=10", "eval.episodes=2")
    return treadle.train(preset, *quick, *settings, progress=False, **overrides)


def test_upper_bounds_by_hand():
    policy, context = pulled_three_times(LinUCBPolicy), torch.ones(1, 1)
    assert [scores(policy, context, alpha)[0].tolist() for alpha in (0, 1, 2)] == [[0.75, 0], [1.25, 1], [1.75, 2]]
    assert [policy.compute_actions(context.numpy(), alpha=alpha)[0][0] for alpha in (1, 2)] == [-1, 0]
    assert policy.compute_actions(context.numpy(), explore=False, alpha=2)[0] == -1


def test_thompson_draws_follow_the_posterior():
    draws = scores(pulled_three_times(LinTSPolicy), torch.ones(20_000, 1), alpha=1)
    assert [*draws.mean(0), *draws.std(0), np.corrcoef(draws.T)[0, 1]] == pytest.approx([0.75, 0, 0.5, 1, 0], abs=0.02)


def test_items_share_one_draw_with_the_posteriors_covariance():
    policy = LinTSPolicy(spaces.Dict(item=spaces.Box(-9, 9, (3, 2))), spaces.Discrete(3), seed=0)
    items = torch.tensor([[1.0, 0], [0, 1], [1, 1]])
    policy.learn_on_batch({"obs": {"item": items[None]}, "action": [2], "reward": [3.0]})
    draws = scores(policy, {"item": items.expand(20_000, 3, 2)}, alpha=2)  # B = [[2, 1], [1, 2]] and b = [3, 3]
    assert draws[:, 0] + draws[:, 1] == pytest.approx(draws[:, 2])
    assert draws.mean(0) == pytest.approx([1, 1, 2], abs=0.05)
    assert np.cov(draws[:, :2].T) == pytest.approx(4 * np.array([[2, -1], [-1, 2]]) / 3, abs=0.1)


def test_the_sums_are_exact_where_single_precision_would_lose_the_ridge():
    rng = np.random.default_rng(0)
    contexts = (1000 + rng.standard_normal((300, 3))).astype(np.float32).astype(float)
    rewards, bandit = contexts @ [1, -1, 0], Bandit(1, 3, ridge=0.5)
    for context, reward in zip(contexts, rewards, strict=True):
        bandit.update(bandit.choose(context), reward)
    theta = np.linalg.solve(0.5 * np.eye(3) + contexts.T @ contexts, contexts.T @ rewards)
    assert bandit.estimate([1, 0, 0])[0] == pytest.approx(theta[0], rel=1e-7)


def test_crossing_lets_users_differ_in_what_they_like():
    space = spaces.Dict(item=spaces.Box(-1, 1, (2, 1)), user=spaces.Box(-1, 1))
    obs = {"item": np.float32([[[1], [-1]]] * 2), "user": np.float32([[1], [-1]])}
    chosen = []
    for crossed in (True, False):
        policy = LinUCBPolicy(space, spaces.Discrete(2), {"cross_features": crossed}, seed=0)
        policy.learn_on_batch({"obs": obs, "action": [0, 0], "reward": [2.0, -1]})
        chosen.append(policy.compute_actions(obs, explore=False)[0].tolist())
    assert chosen == [[0, 1], [0, 0]]


@pytest.mark.parametrize("preset", ["lin-ucb", "lin-ts"])
def test_masks_are_obeyed_in_a_run_and_after_it(preset):
    bandit = treadle.load(train(preset, env=partial(Strict, ONE, spaces.Discrete(5, start=2), True)).run_dir)
    mask = [0, 0, 0, 1, 0]
    assert bandit.choose([0.5], action_mask=mask).action == bandit.act({"observation": [1], "action_mask": mask}) == 5


def test_cumulative_regret_is_the_sum_over_every_environment_and_step():
    def regretful():
        env = Strict(ONE, TWO_ARMS)
        env.step = lambda action, step=env.step: (*step(action)[:4], {"regret": 0.25})
        return env

    assert logged(train("lin-ucb", "env.num_envs=2", env=regretful), "cumulative_regret") == [2.5, 5, 7.5, 10]


def test_each_setting_takes_effect_or_is_refused():
    changes = ["seed=0", "policy.ridge=2", "policy.explore.alpha=0.1", "policy.collect.steps_per_env=20"]
    assert len({train("lin-ts", change).weights_sha256 for change in changes}) == len(changes)
    for change in ("cross_features=false", "discount_factor=0.5", "model.activation=relu", "learn.learning_rate=1"):
        with pytest.raises(ConfigError, match=change.partition("=")[0].partition(".")[0]):
            train("lin-ucb", f"policy.{change}")
    with pytest.raises(ConfigError, match="needs a Discrete action space"):
        train("lin-ucb", env="Pendulum-v1")
    with pytest.raises(ConfigError, match=r"`item` to be a Box of shape \(2, features\)"):
        LinUCBPolicy(spaces.Dict(item=spaces.Box(0, 1, (3, 4))), TWO_ARMS)


def test_rewards_come_late_and_out_of_order_and_across_a_save():
    bandit = Bandit(arms=2, features=1)
    context = np.ones(1)
    first, second, third = bandit.choose(context), bandit.choose(context, id="request 2"), bandit.choose(context)
    other = bandit.choose([2], action_mask=[False, True])
    context[:] = 9  # the caller's array is not kept
    bandit.update(third, 1)
    bandit.save("bandit.safetensors")
    bandit = Bandit.load("bandit.safetensors")
    assert bandit.pending == [first.id, "request 2", other.id]
    bandit.update(second.id, True)
    bandit.update(first, 1.0)
    bandit.forget(other)
    assert (np.array(bandit.estimate([1])).tolist(), bandit.pending) == ([[0.75, 0], [0.5, 1]], [])


def test_a_reloaded_bandit_makes_the_same_draws_among_any_number_of_items():
    bandit = Bandit(features=2, item_features=3, algorithm="lin-ts", alpha=0.5, ridge=2)
    rng = np.random.default_rng(0)
    offers = [{"item": rng.normal(size=(count, 3)), "user": rng.normal(size=2)} for count in range(1, 30)]

    def serve(bandit):
        choices = [bandit.choose(offer) for offer in offers]
        for choice in choices:
            bandit.update(choice, choice.action)
        return [choice.action for choice in choices], bandit.estimate(offers[2])[0].tolist()

    serve(bandit)
    bandit.save("saved")
    assert serve(Bandit.load("saved")) == serve(bandit)


def test_a_trained_run_goes_on_as_a_service():
    bandit = treadle.load(train("lin-ts", "env.kwargs.items=true").run_dir)
    offer = {"item": np.eye(5)[:2]}
    before, choice = bandit.estimate(offer)[0], bandit.choose(offer)
    bandit.update(choice, 100)
    bandit.save("saved")
    assert Bandit.load("saved").estimate(offer)[0][choice.action] > before[choice.action] + 1


def test_threads_lose_no_reward_and_every_save_is_whole():
    bandit = Bandit(arms=1)

    def serve(number):
        bandit.update(bandit.choose(), 1)
        if number % 10 == 0:
            bandit.save("saved")
            model = Bandit.load("saved").policy.model
            assert model.gram.item() == model.moment.item() + 1

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(99)))
    assert np.ravel(bandit.estimate()) == pytest.approx([0.99, 0.1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda bandit: bandit.choose([1, 2, 3]), r"shape \(3,\)"),
        (lambda bandit: bandit.choose(), "needs an observation"),
        (lambda bandit: bandit.choose([1, np.nan]), "NaN"),
        (lambda bandit: bandit.choose([1, 1], action_mask=[0, 0]), "allow one"),
        (lambda bandit: bandit.choose([1, 1], id="a"), "pending already"),
        (lambda bandit: bandit.update("b", 1), "No choice 'b' is pending"),
        (lambda bandit: bandit.update("a", np.nan), "one finite number"),
        (lambda bandit: bandit.update("a", "1"), "one finite number"),
        (lambda bandit: bandit.update("a", 1), "too much for the bandit's sums"),
        (lambda bandit: bandit.save("no/such/folder"), "Cannot write"),
        (lambda bandit: Bandit(), "either arms"),
        (lambda bandit: Bandit(2, alpha=-1), "alpha"),
        (lambda bandit: Bandit(2, algorithm="ucb"), "lin-ucb or lin-ts"),
        (lambda bandit: Bandit(item_features=2).choose([[1, 2]]), 'a dict whose "item"'),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(mistake, message):
    bandit = Bandit(2, 2)
    bandit.choose([2**40, 2**40], id="a")
    with pytest.raises(TreadleError, match=message):
        mistake(bandit)
    assert (bandit.pending, np.ravel(bandit.estimate([1, 0])).tolist()) == (["a"], [0, 0, 1, 1])


def test_a_file_that_is_damaged_newer_or_foreign_is_refused():
    Bandit(2).save("saved")
    whole = Path("saved").read_bytes()
    for content, message in {
        whole[:-1] + bytes([whole[-1] ^ 1]): "checksum",
        whole.replace(b'"format_version":"1"', b'"format_version":"2"'): "format version 2",
        pickle.dumps({"harmless": 1}): "Cannot read",
    }.items():
        Path("saved").write_bytes(content)
        with pytest.raises(TreadleError, match=message):
            Bandit.load("saved")


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"user": [1]}, "ignore 'user'"), ({"mask": [0, 1]}, "ignore 'mask'"), ({"action_mask": [[1], 0]}, "a 0 or a 1")],
)
def test_no_part_of_an_observation_is_passed_over(extra, message):
    with pytest.raises(TreadleError, match=message):
        Bandit(item_features=1).choose({"item": [[1], [2]], **extra})
