"""Tiny environments with known answers, each of which needs one thing from an algorithm."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from treadle.envs import Lock


def one_hot(index, size):
    return np.eye(size, dtype=np.float32)[index]


class Loop(gym.Env):
    """Pays 1 for ever, under a time limit of 5 steps. With `terminates` the limit is reported as a termination."""

    def __init__(self, terminates=False):
        self.terminates = terminates
        self.observation_space, self.action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == 5
        return np.ones(1, np.float32), 1.0, ended and self.terminates, ended and not self.terminates, {}


class OpenLoop(Loop):
    """Each step is the last with chance 1/5. A memory that counts steps then never bootstraps from an unseen count."""

    def step(self, action):
        ended = bool(self.np_random.random() < 0.2)
        return np.ones(1, np.float32), 1.0, ended and self.terminates, ended and not self.terminates, {}


class Delay(gym.Env):
    """The last step pays 1 if the first action matched a cue that only the first observation shows. Chance is 0.25."""

    def __init__(self, length):
        self.length = length
        self.observation_space, self.action_space = spaces.Box(0, 1, (length + 4,)), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.cue = 0, self.np_random.integers(4)
        return self.first_observation(self.cue), {}

    def step(self, action):
        if self.steps == 0:
            self.matched = action == self.cue
        self.steps += 1
        ended = self.steps == self.length
        obs = np.zeros(self.length + 4, np.float32)
        obs[self.steps] = not ended
        return obs, float(ended and self.matched), ended, False, {}

    def first_observation(self, cue):
        return np.concatenate([one_hot(0, self.length), one_hot(cue, 4)])


class ImageRecall(gym.Env):
    """The first image lights one quadrant, and the last action must name it. Chance is 0.25.

    Later images show only the time, as one lit pixel in the top row.
    """

    def __init__(self, length=5):
        self.length = length
        self.observation_space, self.action_space = spaces.Box(0, 255, (12, 12, 1), np.uint8), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.cue = 0, self.np_random.integers(4)
        image = np.zeros((12, 12, 1), np.uint8)
        top, left = 6 * (self.cue // 2), 6 * (self.cue % 2)
        image[top : top + 6, left : left + 6] = 255
        return image, {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == self.length
        image = np.zeros((12, 12, 1), np.uint8)
        image[0, self.steps] = 255
        return image, float(ended and action == self.cue), ended, False, {}


class Recall(Delay):
    """Like Delay, but it is the last action that must match the cue."""

    def step(self, action):
        obs, _, ended, truncated, info = super().step(action)
        return obs, float(ended and action == self.cue), ended, truncated, info


class Fork(gym.Env):
    """Action 0 leads on to a second state, where only action 0 pays, and pays 1. The other actions leave with 0.6.

    A uniform policy gets 0.25 from the second state, so whoever values that policy in place of its own will leave.
    """

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.moved_on = False
        return one_hot(0, 2), {}

    def step(self, action):
        if self.moved_on:
            return one_hot(1, 2), float(action == 0), True, False, {}
        self.moved_on = bool(action == 0)
        return one_hot(1, 2), 0.0 if self.moved_on else 0.6, not self.moved_on, False, {}


class NoisyFork(gym.Env):
    """Action 0 leads on to a second state, where every action pays N(-0.1, 1). The other actions leave with nothing.

    Every step shows the second state, so a batch's mean next value is that state's.
    """

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.moved_on = False
        return one_hot(0, 2), {}

    def step(self, action):
        if self.moved_on:
            return one_hot(1, 2), self.np_random.normal(-0.1, 1), True, False, {}
        self.moved_on = bool(action == 0)
        return one_hot(1, 2), 0.0, not self.moved_on, False, {}


class Coin(gym.Env):
    """Two states in a row, whatever the action. The second pays -1 or 1, evenly."""

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return one_hot(0, 2), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == 2
        return one_hot(1, 2), ended * self.np_random.choice([-1.0, 1.0]), ended, False, {}


class TemptingLock(Lock):
    """The first mistake pays 0.01, so a greedy policy has no reason to go on to the end."""

    def step(self, action):
        was_flawless = self._flawless
        obs, reward, *rest = super().step(action)
        return obs, reward + 0.01 * (was_flawless and not self._flawless), *rest


class Tightrope(gym.Env):
    """Each of 50 places has one action that pays 1 and leads on. The other pays -1 and ends the episode.

    With an epsilon of 0.4, one episode in 70,000 reaches the end, however good the greedy policy is.
    """

    code = np.random.default_rng(0).integers(2, size=50)

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(0, 1, (51,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return one_hot(0, 51), {}

    def step(self, action):
        fell = bool(action != self.code[self.place])
        self.place += not fell
        return one_hot(self.place, 51), -1.0 if fell else 1.0, fell or self.place == 50, False, {}


class StateBandit(gym.Env):
    """One step, whose reward depends on which of 20 states it starts in and not on which of 50 actions is taken."""

    rewards = np.arange(20) / 20

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(0, 1, (20,)), spaces.Discrete(50)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.integers(20)
        return one_hot(self.state, 20), {}

    def step(self, action):
        return one_hot(self.state, 20), self.rewards[self.state], True, False, {}


class Point(gym.Env):
    """Steer a point to the origin in 30 steps. The best return is about -2.4, and standing still gets about -23."""

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(-4, 4, (2,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.position = 0, self.np_random.uniform(-1, 1, 2)
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.steps += 1
        self.position += 0.1 * action
        return self.position.astype(np.float32), -np.hypot(*self.position), False, self.steps == 30, {}


def expert(obs):
    """Point's best action."""
    return np.clip(-10 * obs, -1, 1)
