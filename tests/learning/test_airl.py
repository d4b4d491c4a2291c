"""AIRL must reach the expert where an episode's length gives nothing away, and its reward must hold elsewhere."""

from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from tests.learning.checks import check, train
from tests.recordings import played, saved

pytestmark = pytest.mark.learning

STEPS = 500


class EndlessPole(CartPoleEnv):
    """It pays 1 while CartPole's episode would go on, and never terminates."""

    def step(self, action):
        obs, _, fallen, _, info = super().step(action)
        self.steps_beyond_terminated = None
        return obs, float(not fallen), False, False, info


def pole(reversed_motor: bool = False):
    env = EndlessPole()
    env.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
    env.force_mag *= -1 if reversed_motor else 1
    return gym.wrappers.TimeLimit(env, STEPS)


def balancing(obs):
    return int(obs @ [0.1, 0.3, 3, 1] > 0)


def leaning(obs):
    return int(obs @ [0.1, 0.3, 3, 1] > 1.5)


PPO = ["run.env_steps=400_000", "env.num_envs=8", "eval.episodes=20", "policy.discount_factor=0.98"]
PPO += ["policy.collect.steps_per_env=100", "policy.learn.batch_size=200", "policy.learn.epochs=5"]
PPO += ["policy.learn.learning_rate=[[0, 2e-3], [100%, 1e-5]]", "policy.learn.entropy_weight=0.01"]
PPO += ["policy.normalize.rewards=true"]


@pytest.fixture(scope="module")
def imitated(tmp_path_factory):
    @cache
    def run(teacher, seed):
        folder = tmp_path_factory.mktemp("airl")
        data = saved(played(pole(), 20, teacher, seed), str(folder / "data.npz"), rewards=None)
        return train("ppo", seed, *PPO, env=pole, data=data, reward_model="airl", out=folder / "run")

    return run


def is_expert(value):
    return value >= 0.95 * STEPS


def test_it_reaches_the_expert(imitated):
    def true_return(teacher, seed):
        return imitated(teacher, seed).eval_return

    check(partial(true_return, balancing), is_expert, ablation=partial(true_return, leaning))


def test_its_saved_reward_trains_a_new_agent_whose_motor_is_reversed(imitated):
    """The expert's actions are now the worst ones, so only a reward for its states can help."""

    def transferred(teacher, seed):
        reward = {"type": "saved", "run": imitated(teacher, seed).run_dir}
        return train("ppo", seed, *PPO, "env.kwargs.reversed_motor=true", env=pole, reward_model=reward).eval_return

    check(partial(transferred, balancing), is_expert, ablation=partial(transferred, leaning))
