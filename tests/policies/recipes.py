"""A few iterations of a preset's real pipeline, with no run folder and no evaluation."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from engine import Task, make_envs
from policies.algorithms import BUILT_IN
from tests.helpers import Counter, use_stages
from treadle import load_config
from treadle.config.algorithms import policy_class

# Offline algorithms, bandits, meta-learners, multi-agent methods and TD3-VAE have tests of their own.
ALGORITHMS = [name for name, (_, settings) in BUILT_IN.items() if {"collect", "model"} <= settings.model_fields.keys()]
ALGORITHMS = [name for name in ALGORITHMS if not BUILT_IN[name][1].needs_agents]
ALGORITHMS.remove("ngu")  # R2D2 with a family, whose own tests have what it adds
ALGORITHMS.remove("td3-vae")
ALGORITHMS.remove("maml")
ALGORITHMS.remove("mb-mpo")
VARIANTS = [
    "tqc",
    "crossq",
    "droq",
    "simba",
    "td7",
    "sac-gsde",
    "ppo-gsde",
]  # of others, whose own tests have what they change
ALGORITHMS = [name for name in ALGORITHMS if name not in VARIANTS]
CONTINUOUS = ["ddpg", "td3", "sac", *VARIANTS]
Q_LEARNERS = ["simple-q", "dqn", "r2d2"]
ACTOR_CRITICS = ["ppo", "a2c", "a3c", "impala", "appo"]


def brief(preset, *assignments, **overrides):
    """A config under which each iteration takes 10 steps in each of two environments, and trains."""
    usual = ["run.collectors=0", "run.compile=false", "env.num_envs=2", "policy.collect.steps_per_env=10"]
    usual += {
        "ppo": ["policy.learn.batch_size=10", "policy.learn.epochs=2"],
        "pqn": ["policy.learn.batch_size=10"],  # RAdam adapts only from its sixth update
        "a3c": ["policy.model.memory=none"],
        **{name: ["policy.learn.batch_size=10"] for name in ("impala", "appo")},
        **{
            name: ["policy.learn.batch_size=8", "policy.learn.warmup_steps=0", "policy.learn.updates_per_step=0.1"]
            for name in (*Q_LEARNERS, *CONTINUOUS, "td3-vae", "rainbow")
        },
    }.get(preset, [])
    usual += ["policy.sequence.length=4", "policy.sequence.burn_in=2", "policy.nstep=1"] * (preset == "r2d2")
    return load_config(preset, *usual, *assignments, **overrides)


def actions_for(preset):
    return spaces.Box(-1, 3, (2,)) if preset in CONTINUOUS else spaces.Discrete(3)


def counter_for(preset, length):
    env = Counter(length)
    env.action_space = actions_for(preset)
    return env


def briefly_trained(cfg, env, iterations=2, compiles_acting=False, last=()):
    """The policy and the task. `last` are further stages."""
    with Task().start() as task:
        envs = make_envs(cfg, env=env)
        policy = policy_class(cfg)(envs.observation_space, envs.action_space, cfg.policy, seed=0, compile=False)
        policy.compile_plan.compiles_acting = compiles_acting
        use_stages(cfg, policy, envs)
        for middleware in last:
            task.use(middleware)
        task.run(max_step=iterations)
    return policy, task


class Strict(gym.Env):
    """Random observations and rewards. It fails on an action outside its space, or one that its mask forbade.

    With `masked`, an episode's last observation allows nothing.
    """

    def __init__(self, observation_space, action_space, masked=False):
        self.inner, self.action_space, self.masked = deepcopy(observation_space), action_space, masked
        self.observation_space = self.inner
        if masked:
            self.sizes = np.ravel(action_space.n if isinstance(action_space, spaces.Discrete) else action_space.nvec)
            mask_space = spaces.MultiBinary(int(self.sizes.sum()))
            self.observation_space = spaces.Dict(observation=self.inner, action_mask=mask_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inner.seed(int(self.np_random.integers(1000)))
        self.steps_left = self.np_random.integers(2, 7)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        if self.masked:
            chosen = np.ravel(action - self.action_space.start)
            assert all(mask[index] for mask, index in zip(self.masks, chosen, strict=True)), f"{action} is masked"
        self.steps_left -= 1
        ended, timed_out = bool(self.steps_left == 0), bool(self.np_random.random() < 0.5)
        return self.observe(), self.np_random.normal(), ended and not timed_out, ended and timed_out, {}

    def observe(self):
        if not self.masked:
            return self.inner.sample()
        rng = self.np_random
        self.masks = [(rng.random(n) < 0.3) | (np.arange(n) == rng.integers(n)) for n in self.sizes]
        mask = np.concatenate(self.masks) & (self.steps_left > 0)
        return {"observation": self.inner.sample(), "action_mask": mask.astype(np.int8)}
