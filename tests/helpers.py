"""Tiny environments and policies whose every number is known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from engine import Context, Task, make_batch, make_envs
from engine.data.batch import to_arrays
from engine.data.columns import row_count
from engine.runner.task import current_task
from policies import Policy
from treadle import load_config
from treadle.assembly.pipeline import stages_for
from treadle.assembly.supplies import supplies_for


def config(preset="dqn", *assignments, **overrides):
    """A preset with gamma 0.5 and no warm-up, run eagerly."""
    replays = preset.startswith(("dqn", "simple-q", "r2d2"))
    usual = ["policy.nstep=1", "policy.learn.warmup_steps=0", "policy.learn.batch_size=1"] if replays else []
    usual += ["policy.discount_factor=0.5", "run.compile=false", "env.num_envs=1"]
    return load_config(preset, *usual, *assignments, **overrides)


def run(*stages, steps=1, **fields):
    """Run the stages in a task of their own, and return the context."""
    with Task().start(ctx=Context(**fields)) as task:
        for middleware in stages:
            task.use(middleware)
        task.run(max_step=steps)
    return task.ctx


def use_stages(cfg, policy, envs):
    """Give the current task the config's stages, without evaluation, logs or an end."""
    for stage in stages_for(supplies_for(cfg, policy, envs)):
        current_task().use(stage)
    current_task().follows_config = True


def listed(batch, *names):
    columns = to_arrays(batch)
    values = [columns[name].squeeze().tolist() for name in names]
    return values if len(names) > 1 else values[0]


def episode(rewards, end=None, start=0, gamma=0.5, **columns):
    """[T] rows whose observations count up from `start`. `end` is "terminated", "truncated" or None."""
    steps = np.arange(len(rewards))
    last = steps == len(rewards) - 1
    terminated = last & (end == "terminated")
    return {
        "obs": (start + steps)[:, None].astype(np.float32),
        "next_obs": (start + steps + 1)[:, None].astype(np.float32),
        "action": np.zeros(len(rewards), np.int64),
        "reward": np.array(rewards, np.float32),
        "terminated": terminated,
        "truncated": last & (end == "truncated"),
        "discount": (gamma * ~terminated).astype(np.float32),
        "valid": np.ones(len(rewards), bool),
        **columns,
    }


def joined(*episodes):
    return {name: np.concatenate([each[name] for each in episodes]) for name in episodes[0]}


def fragment(*streams):
    """A [T, envs] batch from each environment's rows."""
    return make_batch({name: np.stack([each[name] for each in streams], axis=1) for name in streams[0]})


class Counter(gym.Env):
    """Counts up from 0, paying the count, and ends at `length`. It returns one array, changed in place."""

    action_space = spaces.Discrete(2)

    def __init__(self, length=2, end="terminated", in_dict=False):
        self.length, self.end, self.in_dict = length, end, in_dict
        box = spaces.Box(0, 1000, (1,))
        self.observation_space = spaces.Dict({"values": box}) if in_dict else box
        self.count = np.zeros(1, np.float32)
        self.observation = {"values": self.count} if in_dict else self.count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.observation, {}

    def step(self, action):
        self.count += 1
        ended = bool(self.count[0] == self.length)
        flags = (ended and self.end != "truncated", ended and self.end != "terminated")
        return self.observation, float(self.count[0]), *flags, {"is_success": self.end == "terminated"}


def counters(cfg, *lengths):
    """One Counter of each length."""
    cfg.env.num_envs, lengths = len(lengths), iter(lengths)
    return make_envs(cfg, env=lambda: Counter(next(lengths)))


class Spy(Policy):
    """Always takes action 0, and keeps what it is given. Its error for a row is `error_of(batch)`."""

    trains_on = "replay"

    def __init__(self, error_of=None):
        self.batches, self.explorations, self.error_of = [], [], error_of

    def compute_actions(self, obs, state=None, prev_action=None, prev_reward=None, explore=True, **exploration):
        self.explorations.append(exploration if explore else None)
        return np.zeros(row_count(obs), np.int64), None, {}

    def learn_on_batch(self, batch):
        self.batches.append(to_arrays(batch))
        return {"loss": 0.0} | ({"priority": self.error_of(self.batches[-1])} if self.error_of else {})

    def get_weights(self):
        return {}

    def set_weights(self, weights):
        pass

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass
