"""EnvPool and Gymnasium-Robotics, on the real packages."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import treadle
from engine import ConfigError, ReplayBuffer, make_envs, task
from engine.data.batch import to_arrays
from engine.data.layouts import stream_rows
from middleware import HerRewardModel, StepCollector, data_pusher, her_data_enhancer
from policies import DQNPolicy
from tests.helpers import Spy, config, run
from tests.learning.checks import logged
from tests.middleware.collect.test_resumed_episodes import assert_goes_on_exactly, collected
from treadle.cli.video import record

POOL = ("env.type=envpool", "env.num_envs=2")
FETCH = ("env.id=FetchReach-v4", "env.wrappers=[{type: DiscretizeAction, kwargs: {bins: 3}}]")


def test_envpool_gives_whole_episodes_with_frames_and_info():
    changes = ["env.kwargs.max_episode_steps=3", "env.frame_stack=2", "env.info_keys=elapsed_step"]
    cfg = config("dqn", *POOL, *changes, "policy.collect.steps_per_env=7")
    with task.start():
        ctx = run(StepCollector(cfg, Spy(), make_envs(cfg)))
    rows = stream_rows(to_arrays(ctx.trajectories), 0)[0]
    assert (rows.truncated.tolist(), rows.terminated.any()) == ([False, False, True] * 4, False)
    assert (rows.obs[:, 0] == rows.obs[:, 1]).all(axis=1).tolist() == [True, False, False] * 4
    position, speed = rows.obs[:, 1, 0], rows.obs[:, 1, 1]
    assert rows.next_obs[:, 1, 0] == pytest.approx(position + 0.02 * speed, abs=1e-6)  # the last of each too
    assert ctx.metrics["info/elapsed_step"] == [1, 1, 2, 2, 3, 3] * 2


def test_envpool_repeats_actions_and_stops_each_copy_at_its_own_end():
    """CartPole pays 1 a step, so a row's reward is the number of steps that it took."""

    def episodes(repeats, steps):
        wrappers = f"env.wrappers=[{{type: RepeatAction, kwargs: {{num_repeats: {repeats}}}}}]"
        cfg = config("dqn", *POOL, wrappers, "env.info_keys=elapsed_step", f"policy.collect.steps_per_env={steps}")
        with task.start():
            ctx = run(StepCollector(cfg, Spy(), make_envs(cfg)))
        rows, stream = stream_rows(to_arrays(ctx.trajectories), 0)
        ends = [np.flatnonzero(rows.terminated & (stream == env))[:5] for env in (0, 1)]
        totals = [rows.reward[stream == env].cumsum()[each - np.argmax(stream == env)] for env, each in enumerate(ends)]
        return np.array(totals), rows.next_obs[np.array(ends)], rows.reward, ctx.metrics["info/elapsed_step"]

    (totals, last, *_), (repeated_totals, repeated_last, rewards, elapsed) = episodes(1, 70), episodes(3, 30)
    assert (totals[0] != totals[1]).any()
    assert repeated_totals.tolist() == totals.tolist()
    assert repeated_last.tolist() == last.tolist()
    assert (set(rewards), elapsed[:4]) == ({1, 2, 3}, [3, 3, 6, 6])


def test_envpool_follows_the_seeds():
    def starts(*assignments, evaluation=False):
        with task.start():
            envs = make_envs(config("dqn", *POOL, "eval.num_envs=2", *assignments), evaluation)
            return envs.reset()[:, 0].tolist() + envs.reset()[:, 0].tolist()

    assert starts() == starts()
    assert len({*starts(), *starts("seed=1"), *starts(evaluation=True)}) == 12


def test_envpool_resumes_with_new_episodes(said):
    cfg = config("dqn", *POOL)
    whole, states = collected(StepCollector, cfg, None, 1)
    (resumed,), _ = collected(StepCollector, cfg, None, 1, states[1])
    assert said("cannot be played again") == [True]
    assert resumed["restarted",][0] == [True, True]
    assert resumed["obs",][0] != whole[0]["obs",][0]


def test_dm_control_gets_500_decisions_in_an_episode():
    quick = ["run.env_steps=520", "policy.learn.warmup_steps=500", "policy.learn.batch_size=8", "eval.episodes=1"]
    result = treadle.train("sac-dmc", *quick, progress=False)
    assert (logged(result, "final/length"), result.updates > 0) == ([500], True)
    assert 0 < result.eval_return < 200


def test_of_envpools_tasks_only_the_atari_games_are_filmed():
    def filmed(*settings):
        quick = ["env.num_envs=1", "policy.collect.steps_per_env=4", "run.env_steps=4", "policy.learn.epochs=1"]
        run = treadle.train(*settings, *quick, "eval.episodes=1", "eval.max_episode_steps=2", progress=False)
        return record(Path(run.run_dir), None, 1, 2, None, False, False, None)["video"]

    with Image.open(filmed("pqn-atari", "policy.model.encoder={type: a3c, kwargs: {channels: 2}}")) as film:
        assert film.size == (160, 210)  # the game's own screen, and not what the agent sees of it
    with pytest.raises(ConfigError, match="only Atari's can be filmed"):
        filmed("pqn", "env.type=envpool")


def test_envpool_trains_with_continuous_actions():
    quick = ["run.env_steps=1", "policy.collect.steps_per_env=32", "run.compile=false", "eval.episodes=2"]
    result = treadle.train("ppo", *POOL, "env.id=Pendulum-v1", *quick, progress=False)
    assert result.updates > 0
    assert -2000 < result.eval_return < -100


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("env.id=Cartpole-v1", "EnvPool has no 'Cartpole-v1'. Did you mean 'CartPole-v1'"),
        ("env.id=treadle.envs:Lock", "EnvPool's own ids"),
        ("env.kwargs.gravty=1", "gravty.*env.kwargs"),
        ("env.kwargs.seed=1", "kwargs.seed is set for EnvPool"),
        ("env.subprocess=true", "subprocess cannot apply"),
        ("env.wrappers=[{type: RepeatAction, kwargs: {num_repeats: 0}}]", "1 or more"),
        ("env.wrappers=[NormalizeReward, {type: RepeatAction, kwargs: {num_repeats: 2}}]", "the first wrapper"),
    ],
)
def test_what_envpool_cannot_do_is_refused(assignment, message):
    with pytest.raises(ConfigError, match=message):
        make_envs(config("dqn", *POOL, assignment))


@pytest.mark.parametrize(
    ("assignment", "command"),
    [
        ("env.type=envpool", "pip install 'envpool>=1.2.5'"),
        ("env.id=FetchPush-v4", "pip install 'gymnasium-robotics>=1.4' 'mujoco<"),
        ("env.id=LunarLander-v3", "pip install 'box2d>=2.3.10' pygame-ce"),
        ("env.id=MiniGrid-Empty-5x5-v0", "pip install 'minigrid"),
        ("env.id=Hopper-v5", r"pip install 'gymnasium\[mujoco\]'"),
        ("env.id=gymnasium_robotics:FetchPush-v4", "pip install 'gymnasium-robotics"),
    ],
)
def test_a_missing_extra_gives_the_install_command(assignment, command, monkeypatch):
    for module in (
        "envpool",
        "gymnasium_robotics",
        "minigrid",
        "gymnasium.envs.box2d.lunar_lander",
        "gymnasium.envs.mujoco.hopper_v5",
    ):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(gym.registry, "FetchPush-v4", raising=False)
    with pytest.raises(ConfigError, match=command):
        make_envs(config("dqn", assignment))


def test_a_mujoco_that_the_robots_cannot_use_gives_the_install_command(monkeypatch):
    def fail(*args):
        raise AssertionError

    monkeypatch.setattr("gymnasium_robotics.utils.mujoco_utils.set_joint_qpos", fail)  # as it does on MuJoCo 3.12
    with pytest.raises(ConfigError, match="pip install .* 'mujoco<3.12'"):
        make_envs(config("dqn", *FETCH))


def test_her_relabels_fetch_reach_as_its_own_compute_reward_does(said):
    sizes = ["policy.collect.steps_per_env=200", "policy.learn.batch_size=200"]
    cfg, buffer_ = config("dqn", *FETCH, *sizes, "her.strategy=future"), ReplayBuffer(300)
    with task.start(cfg):
        envs = make_envs(cfg)
        policy = DQNPolicy(envs.observation_space, envs.action_space, cfg.policy)
        sampler = her_data_enhancer(cfg, buffer_, HerRewardModel(cfg, envs))
        ctx = run(StepCollector(cfg, policy, envs), data_pusher(cfg, buffer_), sampler)
        fresh, rows = to_arrays(ctx.trajectories), to_arrays(ctx.train_data)
        goals = zip(rows.next_obs.achieved_goal, rows.obs.desired_goal, strict=True)
        assert rows.reward.tolist() == [envs.example.unwrapped.compute_reward(*pair, {}) for pair in goals]
        assert np.isfinite(policy.learn_on_batch(ctx.train_data)["loss"])
    assert fresh.reward.mean() + 0.1 < rows.reward.mean() < -0.1
    assert not rows.terminated.any()  # reaching the goal does not end these episodes
    assert said("") == []


def test_fetch_reach_resumes_exactly(said):
    assert_goes_on_exactly(*FETCH, "env.num_envs=1", "env.kwargs.max_episode_steps=5", stops=[4])
    assert said("") == []
