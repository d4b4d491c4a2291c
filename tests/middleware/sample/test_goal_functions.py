"""HER with goal functions that read `info`, and with the conventions of the usual packages."""

from enum import Enum
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import treadle
from engine import ConfigError, ReplayBuffer, Task, make_envs
from engine.data.batch import to_arrays
from engine.envs.kept_info import INFO, InfoPacker, LeftOutError, unpacked_info
from middleware import HerRewardModel, StepCollector, data_pusher, her_data_enhancer, nstep_reward_enhancer
from middleware.sample.goals import GoalJudge, Goals
from middleware.sample.settings import HerSettings
from policies import DQNPolicy
from tests.helpers import config, listed, run
from tests.middleware.sample.goal_line import Line, walk
from tests.middleware.sample.test_her import FINAL, MISSED, draw
from tests.resume.stopping import assert_stops_change_nothing

READERS = {
    "key": lambda info: info["effort"],
    "get": lambda info: info.get("effort", 0),
    "only if single": lambda info: info["effort"] if isinstance(info, dict) else 0,
    "only batches": lambda infos: np.array([info["effort"] for info in infos]),
    "nested": lambda info: info["motor"]["torque"].sum(),
    "string or absent": lambda info: {"walked": 10, "ran": 20}[info["gait"]] if "gait" in info else 30,
}


class Tiring(Line):
    """It goes to 1, 2 and 3, with efforts of 10, 20 and 30, and never reaches its goal at 9."""

    def __init__(self, reader="key"):
        self.reader = reader

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.seen(), {"effort": -1}

    def step(self, action):
        self.place += 1
        info = {"effort": 10 * self.place, "motor": {"torque": np.float32([4, 6]) * self.place}, "frame": np.zeros(999)}
        info |= {"gait": ["walked", "ran"][self.place - 1]} if self.place < 3 else {}
        return self.seen(), -1.0 - info["effort"], False, self.place == 3, info

    def seen(self):
        return {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([9])}

    def compute_reward(self, achieved, goal, info):
        return super().compute_reward(achieved, goal, info) - READERS[self.reader](info)


def collected_and_drawn(env, *assignments, buffer_=None):
    """One episode under its final goal, and then under its own."""
    cfg = config("dqn", *FINAL, "env.num_envs=1", "policy.collect.steps_per_env=4", *assignments)
    buffer_, batches = ReplayBuffer(100) if buffer_ is None else buffer_, []
    with Task().start(cfg) as task:
        envs = make_envs(cfg, env=env)
        policy = DQNPolicy(envs.observation_space, envs.action_space, seed=0, device="cpu", compile=False)
        task.use(StepCollector(cfg, policy, envs))
        task.use(data_pusher(cfg, buffer_))
        task.use(her_data_enhancer(cfg, buffer_, HerRewardModel(cfg, envs)))
        task.use(nstep_reward_enhancer(cfg))
        task.use(lambda ctx: batches.append(ctx.train_data))
        task.run(max_step=1)
    return to_arrays(batches[0])


@pytest.mark.parametrize("reader", READERS)
def test_each_row_is_relabelled_with_its_own_steps_info(reader, said):
    batch = collected_and_drawn(partial(Tiring, reader))
    assert batch.reward.tolist() == [-11, -21, -30, -11, -21, -31]
    assert INFO not in batch
    assert said("") == []


class Remembering(Tiring):
    """Its info holds the distance to the goal that the step had."""

    def __init__(self, needs_it=False):
        self.needs_it = needs_it

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        return obs, -1.0, terminated, truncated, {"distance": 9 - self.place}

    def compute_reward(self, achieved, goal, info):
        distance = info["distance"] if self.needs_it or "distance" in info else abs(achieved - goal).sum(-1)
        return -1.0 * (distance > 0)


def test_an_info_that_answers_for_the_original_goal_is_withheld_or_refused():
    assert collected_and_drawn(Remembering).reward.tolist() == [-1, -1, 0, -1, -1, -1]
    with pytest.raises(ConfigError, match=r"one reward whatever the goal.*reads \['distance'\]"):
        collected_and_drawn(partial(Remembering, needs_it=True))


def test_so_is_each_row_of_a_window():
    assert collected_and_drawn(Tiring, "policy.nstep=2").reward.tolist() == [-21.5, -36, -30, -21.5, -36.5, -31]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_last_step_has_its_own_info_and_not_the_resets(mode):
    vector = partial(SyncVectorEnv, [Tiring], autoreset_mode=mode)
    assert collected_and_drawn(vector).reward.tolist() == [-11, -21, -30, -11, -21, -31]


def test_an_environment_that_ignores_info_stores_none():
    class Indifferent(Tiring):
        compute_reward = Line.compute_reward

    for env, kept in [(Indifferent, False), (Tiring, True)]:
        collected_and_drawn(env, buffer_=(buffer_ := ReplayBuffer(100)))
        assert (INFO in buffer_.gather(np.arange(1))) == kept


def test_a_replay_that_began_with_no_info_goes_on_with_empty_ones_and_says_so(said):
    episode, buffer_ = "policy.collect.steps_per_env=3", ReplayBuffer(100)
    collected_and_drawn(partial(Tiring, "get"), episode, "her.info_bytes=0", buffer_=buffer_)
    assert collected_and_drawn(partial(Tiring, "get"), episode, buffer_=buffer_).reward[:3].tolist() == [-1, -1, 0]
    assert sum(said("this replay has none to give")) == 1
    with pytest.raises(ConfigError, match=r"reads info\['effort'\], but this replay keeps no info"):
        collected_and_drawn(Tiring, episode, buffer_=buffer_)


def test_too_little_room_is_an_error_that_names_the_setting():
    with pytest.raises(ConfigError, match="needs .* bytes or more in replay. Raise her.info_bytes"):
        collected_and_drawn(Tiring, "her.info_bytes=20")


def test_an_info_comes_back_with_its_types_and_owns_up_to_what_was_left_out():
    info = {"a": np.True_, 3: (1, [None, "é"]), "b": {"c": np.int16([[1, 2]])}, "d": float("inf"), "e": np.float32(0.1)}
    packer = InfoPacker(1, 300, [], "size")
    packer.on_step(0, {**info, "large": list(range(200)), "object": Enum("Gait", "walk").walk})
    found = unpacked_info(packer.rows[0])
    assert repr(dict(found)) == repr(info)
    assert found.get("absent", 7) == 7
    for key in ("large", "object"):
        with pytest.raises(LeftOutError):
            found.get(key, 0)


SHORT = "dqn her.copies=4 run.compile=false run.env_steps=80 env.num_envs=2 eval.episodes=1 policy.learn.batch_size=8"
SHORT = [*SHORT.split(), "policy.learn.warmup_steps=10", "policy.collect.steps_per_env=4", "replay.size=30"]


def test_the_infos_resume_exactly():
    assert_stops_change_nothing(*SHORT, stops=(4,), env=Tiring)


def test_the_infos_come_from_collectors(workers, said):
    """With an empty info the function would raise, and with another step's HER would warn that rewards differ."""
    assert treadle.train(*SHORT, "run.collectors=2", env=Tiring, progress=False).updates > 0
    assert not any(said("differ"))


class Parking(Line):
    """As highway-env's: a dense reward with an argument of its own, and success or a crash ends an episode."""

    def compute_reward(self, achieved_goal, desired_goal, info, p=0.5):
        return -np.power(np.dot(np.abs(achieved_goal - desired_goal), np.array([4.0])), p)

    def _is_success(self, achieved_goal, desired_goal):
        return self.compute_reward(achieved_goal, desired_goal, {}) > -0.12


class Panda(Line):
    """As panda-gym's: the functions are those of a task, and success ends an episode."""

    def __init__(self):
        self.task = SimpleNamespace(is_success=lambda achieved, goal, info=None: np.abs(achieved - goal).sum(-1) < 0.05)
        self.compute_reward = lambda achieved, goal, info=None: self.task.is_success(achieved, goal) - np.float32(1)


@pytest.mark.parametrize(("env", "miss"), [(Parking, -2), (Panda, -1)])
def test_a_success_test_stands_in_for_compute_terminated_once_success_has_ended_an_episode(env, miss):
    judge = GoalJudge(make_envs(config("dqn"), env=env), HerSettings())

    def judged(original, ended):
        """Two steps that reached 1, of which the first is given that goal, and the second the goal 2."""
        goals = Goals(np.float32([[1], [1]]), np.float32([[9], [original]]), np.float32([[1], [2]]))
        return [each.tolist() for each in judge.judge(goals, np.zeros(2), np.array([False, ended]), None)]

    assert judged(9, ended=False) == [[0, miss], [False, False]]
    assert judged(9, ended=True) == [[0, miss], [False, True]]  # a crash
    assert judged(1, ended=True) == [[0, miss], [True, False]]
    assert judged(9, ended=False) == [[0, miss], [True, False]]


def test_that_success_ends_episodes_is_saved():
    cfg, samplers = config("dqn", *FINAL), []
    for rows in (walk([0, 1], goal=1, end="terminated"), MISSED):
        (buffer_ := ReplayBuffer(9)).push(rows)
        samplers.append(her_data_enhancer(cfg, buffer_, HerRewardModel(cfg, make_envs(cfg, env=Panda))))
    run(samplers[0])
    samplers[1].load_state_dict(samplers[0].state_dict())
    assert samplers[1].draw(1).terminated[:3].tolist() == [False, False, True]
    assert not any(listed(draw([MISSED], *FINAL, env=Panda), "terminated"))


@pytest.mark.parametrize(
    ("name", "kwargs", "reached"),
    [
        ("FetchPush-v4", {}, (0, False)),
        ("PointMaze_UMaze-v3", {"continuing_task": False}, (1, True)),
        ("HandManipulatePen-v1", {}, (0, False)),
    ],
)
def test_gymnasium_robotics_goals_are_judged_as_its_step_would(name, kwargs, reached):
    gym.register_envs(pytest.importorskip("gymnasium_robotics"))
    envs = make_envs(config("sac", "env.num_envs=1"), env=partial(gym.make, name, **kwargs))
    obs = envs.reset()
    achieved, desired = (obs[key].repeat(4, axis=0) for key in ("achieved_goal", "desired_goal"))
    goals = Goals(achieved, desired + 9, np.concatenate([achieved[:3], desired[:1] + 9]))
    judged = GoalJudge(envs, HerSettings()).judge(goals, np.full(4, reached[0] - 1), np.zeros(4, bool), None)
    assert list(zip(*judged, strict=True)) == [reached] * 3 + [(reached[0] - 1, False)]
