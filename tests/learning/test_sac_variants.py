"""Each variant of SAC on fixed rows whose true values are known. test_presets.py has them on Pendulum."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from policies import MLP, CrossQPolicy, DroQPolicy, SimBaPolicy, TQCPolicy
from policies.continuous.crossq import RenormalizedMLP
from tests.learning.checks import check

pytestmark = pytest.mark.learning


def own_value(policy_class, seed, reward, size, reach=1, model=(), **cfg):
    """The critics' mean value of the policy's action. The rows have one observation, and actions within ±`reach`."""
    rng, space, rows = np.random.default_rng(seed), spaces.Box(-1, 1, (size,)), 2000
    obs = next_obs = np.zeros((rows, size), np.float32)
    data = {"obs": obs, "next_obs": next_obs, "action": rng.uniform(-reach, reach, (rows, size))}
    data |= {"reward": reward(rng, data["action"]), "discount": np.full(rows, 0.9)}
    learn = {"temperature": 0, "learning_rate": 2e-3, "batch_size": 64, **cfg.pop("learn", {})}
    model = {"hidden_sizes": [32, 32], "critic_hidden_sizes": [64, 64], **dict(model)}
    torch.manual_seed(seed)
    cfg |= {"auto_temperature": False, "model": model, "learn": learn}
    policy = policy_class(space, space, cfg, seed=seed, compile=True)
    for chosen in rng.integers(rows, size=(2000, 64)):
        policy.learn_on_batch({name: column[chosen] for name, column in data.items()})
    obs, action = torch.as_tensor(obs), torch.as_tensor(policy.compute_actions(obs, explore=False)[0])
    return torch.stack([critic(obs, action) for critic in policy.model.eval().critics]).mean().item()


def noise(rng, action):
    rewards = rng.standard_normal(len(action))
    return rewards - rewards.mean()


def test_tqcs_truncation_ends_overestimation():
    """Every true value is 0, but the actor finds the corner where the noise happens to look best."""
    value = partial(own_value, TQCPolicy, reward=noise, size=4, quantiles=10, learn={"target_tau": 0.05})
    check(partial(value, dropped_quantiles=6), lambda value: value < 1, ablation=partial(value, dropped_quantiles=0))


def test_droqs_critics_stay_near_what_they_have_seen():
    """No reward is above 1, so no return is above 10. Plain critics follow the slope far beyond the data."""
    learn = {"target_tau": 0.05, "actor_period": 2}
    value = partial(own_value, DroQPolicy, reward=lambda rng, action: 10 * action[:, 0], size=1, reach=0.1, learn=learn)
    check(value, lambda value: 5 < value < 20, ablation=partial(value, model={"norm": "none", "dropout": 0}))


def test_simbas_critics_stay_near_what_they_have_seen(monkeypatch):
    """The rows are those of DroQ's check. The ablation has plain layers in place of the normalised residual ones."""
    sizes = {"hidden_sizes": [16], "critic_hidden_sizes": [16, 16]}
    learn = {"target_tau": 0.05, "actor_learning_rate": 1e-4}  # or it runs to a bound before the critics know anything
    rows = {"reward": lambda rng, action: 10 * action[:, 0], "size": 1, "reach": 0.1}
    value = partial(own_value, SimBaPolicy, **rows, model=sizes, learn=learn)

    def plain(seed):
        monkeypatch.setattr("policies.continuous.simba.ResidualMLP", MLP)
        return value(seed)

    check(value, lambda value: 5 < value < 30, ablation=plain)


def test_crossq_needs_both_steps_in_one_batch(monkeypatch):
    """The reward is the action, so the best is worth 10. Normalised apart, it would look like the data's mean, 0."""
    value = partial(own_value, CrossQPolicy, reward=lambda rng, action: action[:, 0], size=1)
    joint = RenormalizedMLP.forward

    def in_halves(body, rows):
        return torch.cat([joint(body, half) for half in rows.chunk(2)])

    def apart(seed):
        monkeypatch.setattr(RenormalizedMLP, "forward", in_halves)
        return value(seed)

    check(value, lambda value: abs(value - 10) < 2, ablation=apart)
