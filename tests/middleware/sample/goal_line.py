"""A goal environment for worked examples: positions on a line, with reward 0 at the goal and -1 elsewhere."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.helpers import episode


class Line(gym.Env):
    """Reaching the goal does not end an episode."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict({key: spaces.Box(0, 99, (1,)) for key in ("achieved_goal", "desired_goal")})

    def compute_reward(self, achieved, goal, info):
        return (achieved == goal).all(axis=-1) - 1.0


class EndingLine(Line):
    def compute_terminated(self, achieved, goal, info):
        return (achieved == goal).all(axis=-1)


def walk(positions, goal, end=None):
    places = np.float32(positions)[:, None]
    goals = np.full_like(places[1:], goal)
    return episode(
        (places[1:, 0] == goal) - 1.0,
        end,
        obs={"achieved_goal": places[:-1], "desired_goal": goals},
        next_obs={"achieved_goal": places[1:], "desired_goal": goals},
    )
