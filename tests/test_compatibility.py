"""Every algorithm, with every feature, either trains differently for it or refuses it by name.

The manual's table is made from what is expected here. `python -m tests.test_compatibility` writes it.
"""

import re
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from engine import ConfigError, Task
from engine.checkpoint import weights_sha256
from policies.algorithms import BUILT_IN
from tests.recordings import played, saved
from treadle import load_config
from treadle.training import use_recipe

PAGE = Path(__file__).parents[1] / "docs" / "algorithms.md"
TABLE = re.compile(r"^\| Algorithm \| Discrete .*?\n\n", re.DOTALL | re.MULTILINE)
SPACES = {"Discrete": spaces.Discrete(3, start=-1), "Box": spaces.Box(-1, 1, (1,))}
HYBRID = spaces.Tuple(SPACES.values())  # for the algorithm that takes neither alone
# Each feature's setting, and the word by which a refusal must name it.
FEATURES = {
    "N-step": ("policy.nstep=2", "nstep"),
    "Prioritised": ("replay.prioritized=true", "replay"),
    "HER": ("her.copies=4", "her"),
    "Reward model": ("reward_model.type=rnd", "reward_model"),
}
REPLAYING = "N-step, Prioritised, HER, Reward model"
WORKS = {
    **dict.fromkeys(["pg", "ppo", "a2c", "a3c", "impala", "appo"], "Discrete, Box, Reward model"),
    **dict.fromkeys(["simple-q", "dqn", "rainbow"], f"Discrete, {REPLAYING}"),
    **dict.fromkeys(["r2d2", "ngu"], "Discrete, N-step, Prioritised, Reward model"),
    "pqn": "Discrete, Reward model",
    **dict.fromkeys(["ddpg", "td3"], f"Box, {REPLAYING}"),
    **dict.fromkeys(["tqc", "crossq", "droq", "simba", "sac-gsde"], f"Box, {REPLAYING}"),
    "td7": "Box, Prioritised, HER, Reward model",
    "ppo-gsde": "Box, Reward model",
    "td3-vae": REPLAYING,
    "sac": f"Discrete, Box, {REPLAYING}",
    **dict.fromkeys(["cql", "iql"], "Discrete, Box, N-step, Prioritised, Reward model"),
    "td3-bc": "Box, N-step, Prioritised, Reward model",
    **dict.fromkeys(["maml", "mb-mpo"], "Discrete, Box"),
    **dict.fromkeys(["bc", "marwil"], "Discrete, Box"),
    **dict.fromkeys(["lin-ucb", "lin-ts"], "Discrete, Reward model"),
}
SMALL = {
    "policy.nstep": 1,
    "policy.model.hidden_sizes": [4],
    "policy.model.critic_hidden_sizes": None,
    "policy.sequence": {"length": 3, "burn_in": 1},
    "policy.collect.steps_per_env": 10,
    "policy.learn.batch_size": 5,
    "policy.learn.epochs": 1,
    "policy.learn.warmup_steps": 0,
    "policy.learn.updates_per_step": 0.2,
    "policy.vae.pretrain_updates": 2,
    "policy.collect.tasks": 2,
    "mb_mpo": {"reward": "learned", "rollouts": 3, "horizon": 2, "model": {"members": 2, "max_updates": 2}},
    "replay.prioritized": False,
    "replay.alpha": 0.6,
    "replay.beta": None,
    "reward_model.type": "none",
}


class Walk(gym.Env):
    """Four steps along a line. With `goals` the observation is a goal environment's."""

    def __init__(self, action_space, goals):
        self.action_space, self.goals, place = action_space, goals, spaces.Box(-9, 9, (1,))
        self.observation_space = spaces.Dict(achieved_goal=place, desired_goal=place) if goals else place

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, (self.place, self.goal) = 0, self.np_random.uniform(-2, 2, (2, 1)).astype(np.float32)
        return self.observe(), {}

    def step(self, action):
        action = sum(action) if isinstance(action, tuple) else action
        self.steps, self.place = self.steps + 1, self.place + np.float32(action)
        return self.observe(), self.compute_reward(self.place, self.goal, {}).item(), False, self.steps == 4, {}

    def sample_tasks(self, count):
        return [None] * count

    def set_task(self, task):
        """Every episode has a goal of its own as it is."""

    def observe(self):
        return {"achieved_goal": self.place, "desired_goal": self.goal} if self.goals else self.place

    def compute_reward(self, achieved, goal, info):
        return -abs(achieved - goal).sum(-1)


def weights_after(algorithm, space, *assignments):
    usual = load_config(algorithm)
    small = {key: value for key, value in SMALL.items() if has(usual, key)}
    small = {key: value for key, value in small.items() if not any(each.startswith(key) for each in assignments)}
    env = partial(Walk, SPACES.get(space, HYBRID), goals="data" not in usual and "mb_mpo" not in usual)
    if "data" in usual:
        small["data.source"] = saved(played(env(), 4))
    cfg = load_config(algorithm, "run.compile=false", "run.collectors=0", *assignments, env=env, **small)
    cfg.eval.update(episodes=1, num_envs=1)
    with Task().start(cfg) as task:
        policy = use_recipe(cfg, progress=False)
        task.run(max_step=3)
    assert task.ctx.train_iter > 0
    return weights_sha256(policy.get_weights())


def has(cfg, key):
    first, _, rest = key.partition(".")
    return first in cfg and (not rest or has(cfg[first], rest))


@pytest.mark.parametrize("algorithm", WORKS)
def test_each_feature_takes_effect_or_is_refused_by_name(algorithm):
    works, outcomes = WORKS[algorithm].split(", "), {}
    for space in SPACES:
        if space in works:
            outcomes[space], fitting = weights_after(algorithm, space), space
        else:
            with pytest.raises(ConfigError, match=space):
                weights_after(algorithm, space)
    if not outcomes:
        outcomes["Hybrid"], fitting = weights_after(algorithm, "Hybrid"), "Hybrid"
    for feature, (assignment, word) in FEATURES.items():
        if feature in works:
            outcomes[feature] = weights_after(algorithm, fitting, assignment)
        else:
            with pytest.raises(ConfigError, match=f"(?i){word}"):
                weights_after(algorithm, fitting, assignment)
    if len(together := [FEATURES[feature][0] for feature in works if feature in FEATURES]) > 1:
        outcomes["all"] = weights_after(algorithm, fitting, *together)
    assert len(set(outcomes.values())) == len(outcomes), outcomes


def table():
    columns = [*SPACES, *FEATURES]
    rows = [["Algorithm", *columns]]
    rows += [[f"`{name}`", *("✓" * (each in works.split(", ")) for each in columns)] for name, works in WORKS.items()]
    lines = [f"| {' | '.join(row)} |".replace("  ", " ") for row in rows]
    return "\n".join([lines[0], "|-" * len(rows[0]) + "|", *lines[1:], "\n"])


def test_the_manual_has_the_whole_matrix():
    assert WORKS.keys() >= {name for name, (_, settings) in BUILT_IN.items() if not settings.needs_agents}
    assert TABLE.findall(PAGE.read_text(encoding="utf-8")) == [table()]


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text(encoding="utf-8")), encoding="utf-8")
