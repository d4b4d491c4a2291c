"""Each variant of SAC, mostly on fixed rows whose values are known. test_presets.py has them on Pendulum."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from policies import MLP, CrossQPolicy, DroQPolicy, SimBaPolicy, TQCPolicy
from policies.continuous.crossq import RenormalizedMLP
from tests.learning.checks import check, train
from tests.learning.test_continuous import LINE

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


def test_tqcs_truncation_discounts_a_lucky_gamble():
    """Actions below 0 pay nothing. Those above pay noise, which in these rows has a mean of 0.4, and so is worth 4."""

    def gamble(rng, action):
        return np.where(action[:, 0] > 0, rng.normal(0.4, 2, len(action)), 0)

    learn = {"target_tau": 0.05, "actor_learning_rate": 1e-4}
    value = partial(own_value, TQCPolicy, reward=gamble, size=1, quantiles=10, learn=learn)
    check(partial(value, dropped_quantiles=3), lambda value: value < 1, ablation=partial(value, dropped_quantiles=0))


def test_droqs_critics_stay_near_what_they_have_seen():
    """No reward is above 1, so no return is above 10. Plain critics follow the slope far beyond the data."""
    learn = {"target_tau": 0.05, "actor_period": 2}
    value = partial(own_value, DroQPolicy, reward=lambda rng, action: 10 * action[:, 0], size=1, reach=0.1, learn=learn)
    check(value, lambda value: 5 < value < 20, ablation=partial(value, model={"norm": "none", "dropout": 0}))


def test_simbas_critics_stay_near_what_they_have_seen(monkeypatch):
    """The rows are those of DroQ's check. The ablation has plain layers in place of the normalised residual ones."""
    sizes = {"hidden_sizes": [16], "critic_hidden_sizes": [16, 16]}
    rows = {"reward": lambda rng, action: 10 * action[:, 0], "size": 1, "reach": 0.1}
    value = partial(own_value, SimBaPolicy, **rows, model=sizes, learn={"target_tau": 0.05})

    def plain(seed):
        monkeypatch.setattr("policies.continuous.simba.ResidualMLP", MLP)
        return value(seed)

    check(value, lambda value: abs(value) < 20, ablation=plain)


class FaintCue(gym.Env):
    """One step, which costs the action's distance from a cue of ±0.5. It shows 100 plus a hundredth of the cue."""

    observation_space, action_space = spaces.Box(99, 101, (1,)), LINE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.choice([-0.5, 0.5])
        return np.float32([100 + self.cue / 100]), {}

    def step(self, action):
        return np.float32([100]), -abs(float(action[0]) - self.cue), True, False, {}


def test_simba_learns_from_observations_of_any_scale():
    def score(seed, normalized=True):
        settings = "run.env_steps=1200", "policy.learn.warmup_steps=200", "policy.learn.batch_size=64"
        settings += "policy.model.hidden_sizes=[16]", "policy.model.critic_hidden_sizes=[32]", "eval.episodes=50"
        settings += "policy.learn.learning_rate=1e-3", f"policy.normalize.observations={normalized}"
        return train("simba", seed, *settings, env=FaintCue).eval_return

    check(score, lambda value: value > -0.2, ablation=partial(score, normalized=False))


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
