"""Nested actions, large images and badly scaled numbers are learned from, and not merely accepted."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from policies import Gaussian
from policies.networks.images import Planes
from tests.learning.checks import check, train_small
from tests.learning.tasks import Point

pytestmark = pytest.mark.learning


class Match(gym.Env):
    """One step, which pays 1/3 for each part of a nested action that matches a cue. Chance is about 0.25."""

    observation_space = spaces.Discrete(2, start=5)
    action_space = spaces.Dict(
        dial=spaces.Box(300, 500, ()),
        keys=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 2], start=[-1, 7])]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return 5 + self.cue, {}

    def step(self, action):
        cue, (bits, choices) = self.cue, action["keys"]
        hits = [abs(action["dial"] - 350 - 100 * cue) < 25, [*bits] == [cue, 1 - cue], [*choices] == [-cue, 7 + cue]]
        return 5, np.mean(hits), True, False, {}


class Quadrant(gym.Env):
    """One step, which pays 1 for naming the lit quadrant of the older of two large frames. Chance is 0.25."""

    observation_space = spaces.Dict(frames=spaces.Box(0, 255, (2, 64, 64, 1), np.uint8))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cues, self.frames = self.np_random.integers(4, size=2), np.zeros((2, 64, 64, 1), np.uint8)
        for frame, cue in zip(self.frames, self.cues, strict=True):
            top, left = 32 * np.array(divmod(cue, 2)) + self.np_random.integers(16, size=2)
            frame[top : top + 16, left : left + 16] = 255
        return {"frames": self.frames}, {}

    def step(self, action):
        return {"frames": self.frames}, float(action == self.cues[0]), True, False, {}


def patched(measure, owner, name, change, seed):
    """The same run, with a method's result changed."""
    method = getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *args: change(method(*args)))
        return measure(seed)


def match_return(seed):
    return train_small("a2c", seed, "run.env_steps=20_000", "policy.learn.learning_rate=3e-3", env=Match).eval_return


def test_each_part_of_a_nested_action_is_learned():
    untrained_dial = partial(patched, match_return, Gaussian, "log_prob", torch.detach)
    check(match_return, lambda value: value >= 0.95, ablation=untrained_dial)


def quadrant_return(seed):
    settings = ("run.env_steps=1600", "policy.learn.warmup_steps=100", "policy.learn.updates_per_step=0.1")
    return train_small("dqn", seed, *settings, "policy.nstep=1", "replay.size=1600", env=Quadrant).eval_return


def test_dqn_reads_the_older_of_two_large_frames():
    newer_frame_only = partial(patched, quadrant_return, Planes, "__call__", lambda planes: planes[:, [1, 1]])
    check(quadrant_return, lambda value: value >= 0.9, ablation=newer_frame_only)


def in_other_units(offset, reward_scale):
    env = gym.wrappers.TransformObservation(Point(), lambda obs: obs + offset, spaces.Box(-np.inf, np.inf, (2,)))
    return gym.wrappers.TransformReward(env, lambda reward: reward * reward_scale)


@pytest.mark.parametrize(("key", "offset", "reward_scale"), [("observations", 1000, 1), ("rewards", 0, 1e-4)])
def test_normalisation_undoes_awkward_units(key, offset, reward_scale):
    def point_return(normalize, seed):
        settings = ("run.env_steps=30_000", "policy.learn.learning_rate=3e-3", f"policy.normalize.{key}={normalize}")
        env = partial(in_other_units, offset, reward_scale)
        return train_small("a2c", seed, *settings, env=env).eval_return / reward_scale

    check(partial(point_return, True), lambda value: value >= -6, ablation=partial(point_return, False))
