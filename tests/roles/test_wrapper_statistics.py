"""A wrapper's running statistics reach evaluation and loaded agents from the processes that collect."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import treadle
from engine import task
from tests.resume.stopping import resume


class Still(gym.Env):
    """It shows 10 in the first collector, 30 in the second, and 50 in evaluation."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)

    def __init__(self, evaluated=False):
        self.seen = np.float32([50 if evaluated else 10 + 20 * task.router.index])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.seen, {}

    def step(self, action):
        return self.seen, 0.0, False, True, {}


class PaysWhatItShows(gym.Wrapper):
    def __init__(self, env):
        super().__init__(gym.wrappers.NormalizeObservation(env))

    def step(self, action):
        obs, _, *rest = self.env.step(action)
        return obs, float(obs[0]), *rest


@pytest.mark.parametrize("evaluators", [0, 1])
def test_two_collectors_statistics_are_pooled(evaluators, workers):
    """Their mean is 20 and their deviation 10, so evaluation sees 3."""
    settings = ["run.collectors=2", f"run.evaluators={evaluators}", "run.compile=false", "run.env_steps=20"]
    settings += [
        "env.num_envs=1",
        "policy.collect.steps_per_env=5",
        "eval.episodes=1",
        "eval.env.kwargs.evaluated=true",
    ]
    env = {"id": Still, "wrappers": [PaysWhatItShows]}
    result = treadle.train("a2c", *settings, env=env, out="run", progress=False)
    assert result.eval_return == pytest.approx(3, rel=1e-3)
    for best in (False, True):
        own = treadle.load("run", best=best).restore_statistics(PaysWhatItShows(Still(evaluated=True)))
        assert own.reset()[0].item() == pytest.approx(3, rel=1e-3)
    if not evaluators:
        assert resume("run").eval_return == result.eval_return  # with no step left, they come from the checkpoint
