from functools import partial
from statistics import fmean

import pytest
import torch

from policies.losses.distributional import projected_target
from policies.q_learning import dqn
from tests.learning.checks import assert_mostly, check, logged, rows, train, train_small, trained_model
from tests.learning.tasks import Coin, TemptingLock

pytestmark = pytest.mark.learning


def masses_near_both_returns(seed):
    settings = "policy.distributional=true", "policy.nstep=1", "policy.learn.updates_per_step=0.125"
    model = trained_model(train_small("dqn", seed, "run.env_steps=10_000", *settings, env=Coin))
    probabilities = model.logits(rows([1, 0]))[0, 0].softmax(0)
    return [probabilities[(model.support - value).abs() <= 0.4].sum().item() for value in (-1, 1)]


def projected_mean(probabilities, support, reward, discount):
    mean = (probabilities * support).sum(1)
    return projected_target(probabilities, support, reward + discount * mean, torch.zeros_like(discount))


def test_a_distribution_travels_back_whole(monkeypatch):
    def with_only_its_mean(seed):
        monkeypatch.setattr(dqn, "projected_target", projected_mean)
        return masses_near_both_returns(seed)

    check(
        masses_near_both_returns, lambda masses: max(abs(m - 0.5) for m in masses) <= 0.1, ablation=with_only_its_mean
    )


def lock_success(seed, noisy=True):
    settings = f"policy.noisy={noisy}", "policy.explore.epsilon=0", "policy.learn.updates_per_step=0.125"
    return train_small("dqn", seed, "run.env_steps=30_000", *settings, env=partial(TemptingLock, 6)).eval_success


def test_noisy_layers_explore_past_a_small_reward():
    check(lock_success, lambda success: success == 1, ablation=partial(lock_success, noisy=False))


def mean_cartpole_return(seed):
    return fmean(logged(train("rainbow", seed, "eval.every=5_000"), "eval/return"))


def test_the_preset_learns_cartpole():
    assert_mostly(mean_cartpole_return, lambda value: value >= 200)
