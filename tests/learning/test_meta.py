from functools import partial
from statistics import fmean

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import treadle
from middleware.model_based.dynamics import DynamicsEnsemble
from tests.learning.checks import assert_mostly, check, logged, train
from tests.learning.tasks import Point

pytestmark = pytest.mark.learning


class ThreeArms(gym.Env):
    """The task says whether arm 0 or arm 1 pays 1. Arm 2 pays 0.7, which is the best for one who cannot adapt."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def __init__(self, task=0):
        self.set_task(task)

    def sample_tasks(self, count):
        return self.np_random.integers(2, size=count)

    def set_task(self, task):
        self.pays = [1.0 - task, float(task), 0.7]

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.pays[action], True, False, {}


def sampled_return_after_one_step(seed, **changes):
    learn = {"learning_rate": 0.05, "inner_learning_rate": 10, "standardize_advantages": False, **changes}
    settings = {"model": {"hidden_sizes": []}, "collect": {"tasks": 8, "episodes": 64}, "learn": learn}
    iterations = 200 if learn["learning_rate"] else 1
    budget = f"run.env_steps={iterations * 8 * 64 * 2}", "env.num_envs=16", "eval.episodes=1"
    agent, returns = treadle.load(train("maml", seed, *budget, env=ThreeArms, policy=settings).run_dir), []
    for trial in range(40):
        env = ThreeArms(trial % 2)
        agent.adapt(env, learning_rate=10, seed=trial)
        returns += [env.step(agent.act(env.reset()[0], deterministic=False))[1] for _ in range(50)]
    return fmean(returns)


def test_maml_learns_to_try_the_arms_that_tell_the_tasks_apart():
    measure = sampled_return_after_one_step
    check(measure, lambda value: value >= 0.95, ablation=partial(measure, inner_learning_rate=0))
    assert_mostly(partial(measure, learning_rate=0), lambda value: value < 0.95, "untrained should miss")


def test_one_step_of_adaptation_finds_a_hidden_goal():
    """Whatever does not adapt does best to stand still, which gets -15.3 on average."""

    def before_and_after(seed, *assignments):
        result = train("maml", seed, "eval.episodes=100", *assignments)
        return logged(result, "final/return_before")[-1], result.eval_return

    def untrained(seed):
        return before_and_after(seed, "policy.learn.learning_rate=0", "run.env_steps=1")

    check(before_and_after, lambda returns: returns[0] < -13 and returns[1] >= -9, ablation=untrained)


def point_reward(obs, action, next_obs):
    return -np.linalg.norm(next_obs, axis=1)


def test_mb_mpo_steers_the_point_after_1500_real_steps(monkeypatch):
    budget = "run.env_steps=1500", "env.num_envs=5", "policy.collect.steps_per_env=30", "eval.episodes=100"

    def with_models(seed):
        imagining = {"reward": point_reward, "horizon": 30, "starts": "initial"}
        return train("mb-mpo", seed, *budget, env=Point, mb_mpo=imagining).eval_return

    def ppo(seed):
        return train("ppo", seed, *budget, "policy.learn.learning_rate=1e-3", env=Point).eval_return

    check(with_models, lambda value: value >= -6, ablation=ppo)
    monkeypatch.setattr(DynamicsEnsemble, "_update", lambda *_: 0.0)
    assert_mostly(with_models, lambda value: value < -6, "unfitted models should miss")


def test_mb_mpo_swings_up_pendulum_in_a_fifth_of_ppos_steps():
    """Both are tuned to need few steps. With the RL Zoo's long batches PPO would need twice as many."""
    ppo = [
        "env.num_envs=4",
        "policy.collect.steps_per_env=256",
        "policy.discount_factor=0.9",
        "policy.learn.learning_rate=3e-3",
        "policy.normalize={observations: true, rewards: true}",
    ]

    def steps_to_reach(preset, seed, *settings):
        stop = "env.id=Pendulum-v1", "eval.stop_value=-300", "eval.episodes=50"
        result = train(preset, seed, *stop, *settings)
        return result.env_steps if logged(result, "eval/return")[-1] >= -300 else np.inf

    def both(seed):
        # Five episodes may never come near the top, and then no model knows what happens there.
        thorough = "policy.learn.updates_per_step=0.15", "env.num_envs=40", "policy.collect.steps_per_env=5"
        with_models = steps_to_reach("mb-mpo", seed, *thorough, "eval.every=200", "run.env_steps=4000")
        return with_models, steps_to_reach("ppo", seed, *ppo, "eval.every=1024", "run.env_steps=40_000")

    assert_mostly(both, lambda steps: 5 * steps[0] <= steps[1] < np.inf)
