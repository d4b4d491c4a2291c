from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import treadle
from middleware.collect.rollout import initial_memory
from tests.learning.checks import check, logged, train
from tests.learning.tasks import one_hot

pytestmark = pytest.mark.learning


def constant_bonus(batch):
    return np.full(len(batch["reward"]), 0.1)


def best_training_success(length, reward_model, seed):
    result = train("ppo-rnd-lock", seed, f"env.kwargs.length={length}", reward_model=reward_model)
    return max(logged(result, "collect/success"))


@pytest.mark.parametrize("model", ["rnd", "icm"])
def test_novelty_finds_a_reward_that_chance_would_not(model):
    constant = partial(best_training_success, 20, constant_bonus)
    check(partial(best_training_success, 20, model), lambda success: success > 0, ablation=constant)


def test_a_bonus_finds_the_way_through_minigrids_rooms():
    """MountainCar would not do: its -1 a step makes unseen states look good to a new critic, which is a bonus too."""

    def true_return(model, seed):
        return train("ppo-ngu-multiroom", seed, reward_model=model).eval_return

    # The goal pays 1, less 0.9 times the share of the time limit that was used.
    check(partial(true_return, "ngu"), lambda value: value >= 0.6, ablation=partial(true_return, "none"))


class Grid(gym.Env):
    """Nine by nine cells, from a corner, for 100 steps and no reward. A random walk visits 34."""

    observation_space, action_space = spaces.Box(0, 1, (81,)), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = np.zeros(2, int), 0
        return one_hot(0, 81), {}

    def step(self, action):
        self.place = (self.place + [(0, 1), (1, 0), (0, -1), (-1, 0)][action]).clip(0, 8)
        self.steps += 1
        return one_hot(self.place @ [9, 1], 81), 0.0, False, self.steps == 100, {}


def cells_visited(seed):
    """By the most curious member, exploring as little as it did at the end of training."""
    settings = "run.env_steps=60_000", "env.num_envs=8", "eval.episodes=1", "policy.learn.updates_per_step=0.05"
    policy, counts = treadle.load(train("ngu", seed, *settings, env=Grid).run_dir).policy, []
    for _ in range(20):
        env, state = Grid(), initial_memory(policy, Grid.action_space, 1)["state"]
        state["member"][:] = policy.cfg.family.size - 1
        seen = [env.reset()[0]]
        for _ in range(100):
            action, state, _ = policy.compute_actions(seen[-1][None], state)
            seen.append(env.step(action[0])[0])
        counts.append(len(np.unique(seen, axis=0)))
    return np.mean(counts)


def test_ngu_keeps_exploring_what_it_has_long_known(monkeypatch):
    def lifelong_alone(seed):
        monkeypatch.setattr("middleware.reward_models.ngu.episodic_bonus", lambda *_: 1)
        return cells_visited(seed)

    check(cells_visited, lambda cells: cells >= 50, ablation=lifelong_alone)
