"""`run.init_from`."""

import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import treadle
from engine import ConfigError, checkpoint, task
from tests.learning.checks import logged
from tests.offline.test_training import train
from tests.recordings import played, recorded_for, saved
from tests.resume.stopping import resume
from treadle.inference.saved import evaluate_run

ONLINE = ("run.init_from=first", "env.num_envs=1", "policy.collect.steps_per_env=4", "eval.episodes=1")


def first_run(preset, *settings):
    train(preset, *recorded_for(preset), "eval.episodes=1", *settings, out="first")
    return treadle.load("first").policy.get_weights()


@pytest.mark.parametrize(
    ("preset", "report"),
    [("bc", "first: actor, observation statistics. Starting fresh: critic."), ("marwil", "actor, critic, observ")],
)
def test_networks_and_statistics_are_taken_and_named(preset, report, said):
    normalized = "policy.normalize.observations=true"
    before = first_run(preset, normalized)
    after = treadle.load(train("a2c", *ONLINE, normalized, "policy.learn.learning_rate=0").run_dir).policy.get_weights()
    assert all(torch.equal(after[name], each) for name, each in before.items() if "/" not in name)
    assert after["normalizer/obs/count"] == before["normalizer/obs/count"] + 4
    assert sum(said(report)) == 1


def test_targets_start_from_the_loaded_weights():
    before = treadle.load(train("dqn", "seed=1", "eval.episodes=1", out="first").run_dir).policy.get_weights()
    folder = train("dqn", *ONLINE, "policy.learn.target_tau=0.01").run_dir
    (target,) = checkpoint.load(checkpoint.latest(Path(folder)))["parts"]["policy"]["targets"]
    torch.testing.assert_close(target, before, atol=0, rtol=0)


def test_sac_starts_from_all_that_cql_learned(said):
    before = first_run("cql-pendulum")
    settings = "policy.learn.learning_rate=0", "policy.learn.warmup_steps=0", "policy.learn.batch_size=2"
    result = train("sac-pendulum", *ONLINE, *settings)
    after = treadle.load(result.run_dir).policy.get_weights()
    assert result.updates > 0
    torch.testing.assert_close(after, {name: before[name] for name in after}, atol=0, rtol=0)
    assert sum(said("actor, critics. Not used: conservative_weight_log_scale.")) == 1


def test_a_resumed_run_keeps_its_own_weights_and_needs_the_first_no_more():
    first_run("bc")
    straight, stopped = train("a2c", *ONLINE, "run.env_steps=12"), train("a2c", *ONLINE)
    shutil.rmtree("first")
    assert resume(stopped.run_dir, "run.env_steps=12").weights_sha256 == straight.weights_sha256


def test_what_cannot_be_taken_is_refused_before_a_run_folder_is_made():
    first_run("bc")
    for settings, message in {
        "ppo policy.model.hidden_sizes=[64,32]": "no network of .*BCPolicy",
        "dqn policy.model.activation=tanh": "no network of",
        "ppo policy.model.activation=relu": "policy.model.activation=tanh",
        "ppo policy.normalize.observations=true": "policy.normalize.observations=false",
        "ppo env.id=Acrobot-v1": "trained with the observation_space",
        "ppo run.init_from=nowhere": "run.init_from: nowhere is not a run folder",
    }.items():
        preset, change = settings.split()
        with pytest.raises(ConfigError, match=message):
            train(preset, *ONLINE, change)
    with task.start(treadle.load_config("ppo", *ONLINE)), pytest.raises(ConfigError, match="Add the stage warm_st"):
        task.use(lambda ctx: None).run(max_step=1)
    assert not Path("runs").exists()


def test_a_fixed_temperature_is_the_one_written_whatever_was_tuned_before():
    first_run("cql-pendulum")
    settings = "policy.auto_temperature=false", "policy.learn.temperature=0.25", "policy.learn.batch_size=2"
    result = train("sac-pendulum", *ONLINE, *settings, "policy.learn.warmup_steps=0")
    assert logged(result, "train/actor/temperature") == [0.25]


def test_another_support_is_refused():
    train("rainbow", "eval.episodes=1", out="first")
    with pytest.raises(ConfigError, match="trained with policy.distributional.low=-100"):
        train("rainbow", *ONLINE, "policy.distributional.low=0")


def test_an_environment_can_come_later_for_evaluation_but_not_on_resume():
    data = saved(played(gym.make("CartPole-v1"), 2))
    train("bc", "env.kwargs.max_episode_steps=3", data=data, out="first")
    assert evaluate_run(Path("first"), 1, None, env="CartPole-v1")["eval_return"] == 3
    with pytest.raises(ConfigError, match="env.id cannot change"):
        resume("first", "env.id=CartPole-v1")
