"""With the environment's reward hidden, 200 comparisons must teach what the teacher likes, and a coin's must not."""

from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest

import treadle
from tests.learning.checks import assert_mostly, check, train
from tests.learning.tasks import Point
from tests.learning.test_imitation import PPO
from tests.recordings import played

pytestmark = pytest.mark.learning


def pendulum(seed, *settings, **overrides):
    return train("sac-pendulum", seed, "reward_model.type=preferences", *settings, **overrides)


@cache
def with_mistakes(share, seed):
    return pendulum(seed, f"reward_model.teacher.kwargs.mistakes={share}").eval_return


@pytest.mark.parametrize(("mistakes", "mark"), [(0, -250), (0.1, -400)])
def test_it_swings_up_the_pendulum(mistakes, mark):
    assert_mostly(partial(with_mistakes, mistakes), lambda value: value >= mark)


def test_a_coins_labels_teach_nothing():
    assert_mostly(partial(with_mistakes, 0.5), lambda value: value < -900, "the ablation should miss")


def spinning(left, right, way: int):
    return "right" if way * (right.next_obs[:, 2].sum() - left.next_obs[:, 2].sum()) > 0 else "left"


@pytest.mark.parametrize("way", [1, -1])
def test_a_teacher_who_likes_spinning_gets_that(way):
    def speed(seed):
        run = pendulum(
            seed, "run.env_steps=10_000", reward_model={"teacher": {"type": spinning, "kwargs": {"way": way}}}
        )
        return played(gym.make("Pendulum-v1"), 10, treadle.load(run.run_dir).act)["observations"][:, 2].mean()

    assert_mostly(speed, lambda value: way * value >= 5)  # of at most 8


def test_it_teaches_ppo():
    def true_return(mistakes, seed):
        teacher = {"kwargs": {"mistakes": mistakes}}
        model = {"type": "preferences", "labels": 100, "segment_length": 10, "teacher": teacher}
        return train("ppo", seed, *PPO, env=Point, reward_model=model).eval_return

    check(partial(true_return, 0), lambda value: value >= -8, ablation=partial(true_return, 0.5))


class Hanging(gym.Wrapper):
    """A pendulum that starts at rest comes near the top only if it is swung on purpose."""

    def __init__(self, heights):
        super().__init__(gym.make("Pendulum-v1"))
        self.heights = heights

    def reset(self, **given):
        info = super().reset(**given)[1]
        self.unwrapped.state = np.array([np.pi, 0])
        return np.float32([-1, 0, 0]), info

    def step(self, action):
        result = super().step(action)
        self.heights.append(result[0][0])
        return result


def test_before_any_label_it_goes_where_random_actions_do_not():
    def share_near_the_top(weight, seed):
        settings, heights = ("run.env_steps=4000", "eval.episodes=1", "reward_model.exploration_steps=4000"), []
        pendulum(
            seed, *settings, "reward_model.labels=10", f"reward_model.weight={weight}", env=lambda: Hanging(heights)
        )
        return np.mean(np.array(heights) > 0.5)

    check(partial(share_near_the_top, 1), lambda share: share >= 0.1, ablation=partial(share_near_the_top, 0))
