"""The learner's statistics reach every other process."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import treadle
from engine import Role, stage, task
from tests.roles.parts import QUICK
from treadle.training import use_recipe


class OneTwoThree(gym.Env):
    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 1
        return np.float32([1]), {}

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), 1.0, self.count == 4, False, {}


def view_of(policy):
    """What the policy makes of the observation 4, and how many it has counted."""
    four = policy.normalized(policy.on_device({"obs": np.float32([[4]])})).obs.item()
    return [round(four, 3), policy.get_weights()["normalizer/obs/count"].item()]


def train_and_note(preset, *roles):
    settings = ["policy.normalize.observations=true", "policy.collect.steps_per_env=3", "env.num_envs=1"]
    cfg = treadle.load_config(preset, *QUICK, *settings, *roles, env=OneTwoThree)
    with task.start(cfg, out="run"):
        policy = use_recipe(cfg, progress=False)

        class Note:
            def __call__(self, ctx):
                pass

            def on_finish(self, ctx):
                Path(f"after-{task.router.node_id}").write_text(json.dumps(view_of(policy)))

        task.use(stage(roles=list(Role))(lambda: Note())())
        task.run(max_step=12)
        return task.ctx.env_step, policy


@pytest.mark.parametrize(
    ("preset", "roles", "processes"),
    [
        ("ppo", ["run.collectors=1", "run.evaluators=1"], 3),
        pytest.param("dqn", ["run.collectors=2", "policy.learn.warmup_steps=0"], 3, marks=pytest.mark.learning),
        pytest.param("a3c", ["run.collectors=1"], 2, marks=pytest.mark.learning),
        pytest.param("ppo", ["run.collectors=1", "run.learners=2"], 3, marks=pytest.mark.learning),
    ],
)
def test_every_process_and_a_loaded_agent_make_2_449_of_4(preset, roles, processes):
    steps, policy = treadle.run(lambda: train_and_note(preset, *roles))
    views = [json.loads(path.read_text()) for path in Path().glob("after-*")]
    assert steps >= 36
    assert views == [[2.449, steps]] * processes
    assert view_of(policy) == view_of(treadle.load("run").policy) == [2.449, steps]
