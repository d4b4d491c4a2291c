"""With the velocities hidden, one observation does not tell which way the pole is falling."""

from functools import partial

import gymnasium as gym
import pytest
from gymnasium import spaces

from tests.learning.checks import check, train

pytestmark = pytest.mark.learning


def cartpole_without_velocities():
    env = gym.make("CartPole-v1")
    low, high = env.observation_space.low[::2], env.observation_space.high[::2]
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], spaces.Box(low, high))


def blind_cartpole_return(memory, seed):
    settings = [
        *("run.env_steps=120_000", "env.num_envs=16", "eval.episodes=20", "run.compile=false"),
        *("policy.discount_factor=0.99", "policy.gae_lambda=0.9", "policy.collect.steps_per_env=64"),
        *("policy.learn.batch_size=512", "policy.learn.learning_rate=[[0, 2e-3], [100%, 0]]"),
        *("policy.normalize.observations=true", "policy.normalize.rewards=true"),
        # Once every episode is whole, the advantages are noise. Standardised, that would walk the policy away again.
        "policy.learn.standardize_advantages=false",
    ]
    if memory != "none":
        settings += [f"policy.model.memory={memory}", "policy.model.memory_size=32", "policy.model.hidden_sizes=[32]"]
    return train("ppo", seed, *settings, env=cartpole_without_velocities).eval_return


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_ppo_balances_a_pole_whose_velocities_are_hidden_only_with_a_memory(memory):
    plain = partial(blind_cartpole_return, "none")
    check(partial(blind_cartpole_return, memory), lambda value: value >= 450, ablation=plain)
