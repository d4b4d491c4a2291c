from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import treadle
from policies import DDPGPolicy, TD3Policy
from policies.continuous import ddpg
from policies.networks import bounded
from tests.learning.checks import check, rows, train, train_small
from tests.learning.tasks import Loop

pytestmark = pytest.mark.learning

NARROW = "policy.model.hidden_sizes=[64, 64]"
LINE = spaces.Box(-1, 1, (1,))


class OneStep(gym.Env):
    def __init__(self, action_space, reward):
        self.observation_space, self.action_space, self.reward = LINE, action_space, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(self.reward(action)), True, False, {}


class ContinuousLoop(Loop):
    def __init__(self, terminates=False):
        super().__init__(terminates)
        self.action_space = LINE


def pendulum(preset, seed, *assignments):
    settings = "run.env_steps=15_000", "policy.learn.learning_rate=1e-3", "eval.episodes=20", NARROW
    return train(preset, seed, *settings, *assignments).eval_return


@pytest.mark.parametrize("preset", ["ddpg", "td3", "sac"])
def test_the_actor_learns_through_its_critic(preset, monkeypatch):
    def detached(seed):
        forward = torch.nn.Module.__call__

        def blind(critic, obs, action):  # the gradient stays in the graph, as zeros
            return forward(critic, obs, action.detach() + 0 * action)

        monkeypatch.setattr("policies.networks.critics.ActionCritic.__call__", blind)
        return pendulum(preset, seed)

    check(partial(pendulum, preset), lambda value: value >= -250, ablation=detached)


def imagined_value(policy_class, seed):
    """The mean Q of the policy's own actions, on fixed rows where every true value is 0."""
    rng, space = np.random.default_rng(seed), spaces.Box(-1, 1, (4,))
    obs, next_obs = rng.standard_normal((2, 2000, 4), np.float32)
    data = {"obs": obs, "next_obs": next_obs, "action": rng.uniform(-1, 1, (2000, 4))}
    data |= {"reward": rng.standard_normal(2000), "discount": np.full(2000, 0.9)}
    policy = policy_class(space, space, {"model": {"hidden_sizes": [64, 64]}}, seed=seed, compile=True)
    for chosen in rng.integers(2000, size=(5000, 256)):
        policy.learn_on_batch({name: column[chosen] for name, column in data.items()})
    with torch.no_grad():
        return -ddpg.actor_loss(policy, policy.on_device(data)).item()


def test_td3_overestimates_less_than_ddpg():
    ddpgs = {}

    def share_of_ddpgs(policy_class, seed):
        if seed not in ddpgs:
            ddpgs[seed] = imagined_value(DDPGPolicy, seed)
        assert ddpgs[seed] > 0.1
        return imagined_value(policy_class, seed) / ddpgs[seed]

    off = {"twin": False, "learn": {"actor_period": 1, "target_period": 1, "target_noise": 0.0}}
    ablation = partial(share_of_ddpgs, TD3Policy.with_updates(defaults=off))
    check(partial(share_of_ddpgs, TD3Policy), lambda share: share < 0.5, ablation=ablation)


def briefly(preset, env, steps, seed, *assignments):
    """The policy after a run on a task with one observation, where small batches do."""
    settings = f"run.env_steps={steps}", "policy.discount_factor=0.9", "policy.learn.updates_per_step=0.25", NARROW
    settings += "policy.learn.batch_size=64", "policy.learn.learning_rate=1e-3", "policy.learn.warmup_steps=200"
    result = train_small(preset, seed, *settings, "eval.episodes=1", *assignments, env=env)
    policy = treadle.load(result.run_dir).policy
    policy.model.requires_grad_(False)
    return policy


def soft(env, steps, seed, *assignments, temperature=0.5):
    fixed = "policy.auto_temperature=false", f"policy.learn.temperature={temperature}"
    return briefly("sac", env, steps, seed, *fixed, *assignments)


def test_with_no_reward_sac_spreads_its_actions_as_evenly_as_it_can(monkeypatch):
    def deviation(seed):
        policy = soft(partial(OneStep, LINE, lambda action: 0), 5000, seed)
        return policy.compute_actions(np.ones((10_000, 1), np.float32))[0].std()

    def uncorrected(seed):
        monkeypatch.setattr(bounded, "_log_slope", lambda wide: 0)
        return deviation(seed)

    check(deviation, lambda value: abs(value - 0.59) <= 0.05, ablation=uncorrected)


def test_discrete_sac_finds_the_softmax_of_the_rewards():
    def probability(seed, temperature=0.5):
        policy = soft(partial(OneStep, spaces.Discrete(2), lambda arm: arm == 0), 5000, seed, temperature=temperature)
        return policy.model(rows([1])).softmax(1)[0, 0].item()

    check(probability, lambda value: abs(value - 0.881) <= 0.03, ablation=partial(probability, temperature=0))


QUICK_TARGET = "policy.learn.target_tau=0.05"  # at 0.005, 2,500 updates would sum only the first 12 terms


def test_sacs_values_hold_the_entropy_to_come():
    def value(seed, backup=True):
        policy = soft(Loop, 10_000, seed, QUICK_TARGET, f"policy.backup_entropy={backup}")
        return policy.model.critics[0](rows([1])).mean().item()

    check(value, lambda value: abs(value - 13.12) <= 0.5, ablation=partial(value, backup=False))


@pytest.mark.parametrize("preset", ["ddpg", "td3", "sac"])
def test_critics_bootstrap_through_a_time_limit(preset):
    def value(seed, terminates=False):
        train_it = partial(soft, temperature=0) if preset == "sac" else partial(briefly, preset)
        policy = train_it(partial(ContinuousLoop, terminates), 10_000, seed, QUICK_TARGET)
        return policy.model.critics[0](rows([1]), policy.distribution(rows([1])).mode()).item()

    check(value, lambda value: abs(value - 10) <= 0.5, ablation=partial(value, terminates=True))
