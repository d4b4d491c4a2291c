"""The diagnostics in whole runs: each fault is named, the figures are right, and training is left alone."""

import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import treadle
from engine import ConfigError, NonFiniteError, ReplayBuffer, Task, make_envs
from engine.config.schema import setting
from middleware import (
    StepCollector,
    data_pusher,
    diagnostics_logger,
    metrics_logger,
    replay_sampler,
    termination_checker,
    trainer,
)
from policies import DQNPolicy, PPOPolicy
from tests.helpers import Counter
from tests.resume.stopping import assert_stops_change_nothing
from tests.roles.parts import rows_of

QUICK = ("run.compile=false", "eval.every=null", "eval.episodes=1", "env.num_envs=16", "policy.model.hidden_sizes=[16]")
PPO = ("ppo", *QUICK, "policy.collect.steps_per_env=16", "policy.learn.batch_size=256", "policy.learn.epochs=2")
REPLAYING = (*QUICK, "policy.learn.batch_size=32", "policy.learn.updates_per_step=0.02")
LSTM = ("policy.model.memory=lstm", "policy.model.memory_size=8")
WILD_DQN = ("policy.learn.learning_rate=30", "policy.learn.target_period=1", "policy.model.activation=leaky_relu")
HOLD_STILL = (f"env.id={__name__}:Push", "env.kwargs.best=0")
FAULTS = {
    "collapsed_entropy": (*PPO, "policy.learn.learning_rate=3"),
    "exploding_values": ("dqn", *REPLAYING, *WILD_DQN),
    "swamped_trunk": (*PPO, *LSTM, "policy.normalize.rewards=false"),
    "no_reward": (*PPO, "env.id=MountainCar-v0"),
    "saturated_actions": ("ddpg", *REPLAYING, "policy.learn.actor_learning_rate=30", *HOLD_STILL),
}
ALWAYS = {"reward_min", "reward_max", "dormant_units"}
OF_Q, OF_V = {"largest_value", "q", "realised_return"}, {"largest_value", "explained_variance"}


def train(*settings, steps=6_144, **overrides):
    return treadle.train(*settings, f"run.env_steps={steps}", progress=False, **overrides)


def figures(run_dir):
    """The latest of each."""
    prefix = "diagnostics/"
    return {name.removeprefix(prefix): row[name] for row in rows_of(run_dir) for name in row if name.startswith(prefix)}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_run_names_its_fault_and_keys_that_it_has(fault, said):
    result = train(*FAULTS[fault])
    assert list(result.findings) == [fault]
    message = result.findings[fault]
    assert any(said(message))
    cfg, keys = treadle.load_config(*FAULTS[fault]), re.findall(r"policy(?:\.\w+)+", message)
    assert keys
    assert all(setting(cfg, key, None) is not None for key in keys)


def test_the_advice_for_a_swamped_trunk_ends_the_finding():
    assert train(*FAULTS["swamped_trunk"], "policy.normalize.rewards=true").findings == {}


def test_a_run_that_dies_of_its_values_says_so(said):
    plain_steps = ("policy.learn.optimizer.type=sgd", "policy.learn.grad_clip=null", "policy.learn.learning_rate=1")
    with pytest.raises(NonFiniteError):
        train("a2c", *QUICK, *plain_steps, "policy.model.activation=leaky_relu", "policy.collect.steps_per_env=40")
    assert any(said("The values are exploding"))


class Push(gym.Env):
    """One step, which pays 1 less the action's distance from the `best`. By default that is at the bound."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, discrete=False, best=1):
        self.best = best
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 1 - abs(float(np.sum(action)) - self.best), True, False, {}


def test_bang_bang_control_that_is_right_is_no_fault():
    quickly = ("policy.learn.actor_learning_rate=0.05", "policy.learn.learning_rate=0.05")
    result = train("ddpg", *REPLAYING, *quickly, env=Push, steps=8_192)
    assert (figures(result.run_dir)["saturated_actions"], result.findings) == (1, {})
    assert result.eval_return > 0.99


def test_low_entropy_on_a_solved_task_is_no_fault():
    result = train(*PPO, "policy.learn.learning_rate=0.1", "env.kwargs.discrete=true", env=Push, steps=8_192)
    assert figures(result.run_dir)["entropy_share"] < 0.02
    assert (result.eval_return, result.findings) == (1, {})


class Constant(nn.Module):
    """Every Q-value is 7, or every value. One of its four units is dead."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.level = nn.Parameter(torch.full((1, 2), 7.0))

    def forward(self, obs):
        return self.level + 0 * torch.relu(obs + torch.tensor([1, 1, 1, -100])).sum(1, keepdim=True)

    def value(self, obs):
        return self(obs)[:, 0]


STILL = ("run.compile=false", "policy.learn.learning_rate=0", "policy.discount_factor=0.5", "eval.episodes=1")


def test_a_hand_composed_pipeline_with_a_users_network_gets_known_figures():
    cfg = treadle.load_config("dqn", *STILL, "policy.nstep=1", "env.num_envs=1", "policy.collect.steps_per_env=100")
    with Task().start(cfg) as task:
        envs, buffer_ = make_envs(cfg, env=Counter), ReplayBuffer(100)
        policy = DQNPolicy(envs.observation_space, envs.action_space, cfg.policy, model=Constant(None, None))
        learning = [data_pusher(cfg, buffer_), replay_sampler(cfg, buffer_), trainer(cfg, policy)]
        ending = [measuring := diagnostics_logger(cfg, policy), metrics_logger(cfg), termination_checker(1_000)]
        for stage in [StepCollector(cfg, policy, envs), *learning, *ending]:
            task.use(stage)
        task.run()
    # An episode pays 1 and then 2, so both of its steps realise 2.
    known = {"reward_min": 1, "reward_max": 2, "dormant_units": 0.25, "largest_value": 7, "q": 7, "realised_return": 2}
    assert (figures(task.run_dir), measuring.findings) == (known, {})


def test_a_policy_that_stands_still_is_uniform_and_never_clipped():
    settings = ("policy.collect.steps_per_env=1200", "policy.learn.epochs=1", "env.kwargs.length=3")
    result = train("ppo", *STILL, *settings, f"policy.model.type={__name__}:Constant", env=Counter, steps=1_200)
    known = {"entropy_share": 1, "clip_fraction": 0, "explained_variance": 0, "largest_value": 7}
    assert {name: figures(result.run_dir)[name] for name in known} == pytest.approx(known, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ((*PPO, *LSTM), OF_V | {"entropy_share", "clip_fraction"}),
        ((*PPO, "env.id=Pendulum-v1", "env.type=tensor"), OF_V | {"action_std", "saturated_actions", "clip_fraction"}),
        (("impala", *QUICK, "run.collectors=0"), OF_V | {"entropy_share"}),
        (("pqn", *QUICK), OF_Q),
        (("r2d2", *REPLAYING), OF_Q),
        (("ngu", *QUICK, "policy.learn.updates_per_step=0.005"), OF_Q - {"realised_return"}),
        (("crossq", *REPLAYING, "policy.model.critic_hidden_sizes=[16]"), OF_Q | {"action_std", "saturated_actions"}),
        (("td7", *REPLAYING, "policy.assessment=null"), OF_Q | {"saturated_actions"}),
    ],
    ids=lambda each: each[0] if isinstance(each, tuple) else "",
)
def test_each_algorithm_has_the_figures_that_mean_something_for_it(settings, names):
    warmup = ["policy.learn.warmup_steps=1000"] * ("replay" in treadle.load_config(settings[0]))
    assert figures(train(*settings, *warmup, steps=1_200).run_dir).keys() == ALWAYS | names


def test_each_of_several_policies_has_its_own():
    result = train("qmix", *REPLAYING, "policy.learn.warmup_steps=1000", steps=1_200)
    assert figures(result.run_dir).keys() == {f"{name}/shared" for name in ALWAYS | OF_Q}


class Restless(nn.Module):
    """In any mode it draws noise and keeps statistics."""

    def __init__(self, observation_space):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU())
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, obs):
        self.mean.lerp_(obs.mean(0), 0.1)
        self.calls = self.calls + 1
        return self.layers(obs - self.mean + torch.randn_like(obs) * np.random.random())


def test_measuring_changes_nothing_that_is_learned():
    settings = ("dqn", *REPLAYING, "policy.noisy=true", f"policy.model.encoder={__name__}:Restless")
    on, off = (train(*settings, f"log.diagnostics={each}", steps=1_500) for each in ("true", "false"))
    assert (figures(on.run_dir).keys(), figures(off.run_dir)) == (ALWAYS | OF_Q, {})
    assert on.weights_sha256 == off.weights_sha256


def test_a_resumed_run_measures_at_the_same_steps():
    assert_stops_change_nothing(*PPO, "run.env_steps=3584", "run.log_every=256", stops=(3, 5, 12))


def test_a_hook_that_fails_costs_only_its_own_figures():
    broken = PPOPolicy.with_updates(q_value_fn=lambda policy, batch: 1 / 0)
    assert figures(train(*PPO, policy=broken, steps=1_024).run_dir).keys() >= ALWAYS | OF_V


def test_steps_a_second_is_the_rate_of_training():
    result = train(*PPO, "run.log_every=256", steps=1_024)
    rows = [row for row in rows_of(result.run_dir) if "steps_per_second" in row]
    assert [row["env_step"] for row in rows] == [256, 512, 768, 1_024]
    assert sum(256 / row["steps_per_second"] for row in rows) == pytest.approx(result.train_seconds, rel=1e-3)


def test_a_recipe_may_not_have_the_stage_twice():
    with pytest.raises(ConfigError, match="has diagnostics_logger, which Treadle adds itself"):
        train(*PPO, recipe=lambda cfg, policy: [diagnostics_logger(cfg, policy)])
