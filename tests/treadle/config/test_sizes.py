"""A size that the machine cannot hold is refused before the first step, by the name of its setting."""

import re
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

import treadle
from engine import ConfigError, make_envs, task
from engine.config.sizes import check_sizes
from engine.envs.widths import widths_of
from tests.helpers import Counter, config
from treadle.cli import commands as cli
from treadle.config.presets import presets


@pytest.fixture(autouse=True)
def _sixteen_gigabytes(monkeypatch):
    for module in ("engine.config.sizes", "engine.envs.widths"):
        monkeypatch.setattr(f"{module}.memory_limit", lambda: 16 * 10**9)


@pytest.mark.parametrize(
    "command",
    [
        "ppo policy.model.hidden_sizes=[1e9]",
        "ppo policy.model.hidden_sizes=[1e5,1e5]",
        "ppo env.frame_stack=1e8",
        "ppo env.num_envs=1e9",
        "ppo env.subprocess=true env.num_envs=1e4",
        "ppo eval.episodes=1e10 eval.num_envs=1e9",
        "ppo policy.collect.steps_per_env=1e9",
        "ppo policy.model.memory=gru policy.model.memory_size=1e5",
        "ppo run.collectors=1e4",
        "ppo run.threads=1e9",
        "ppo reward_model.type=rnd reward_model.features=1e9",
        "ppo reward_model.type=[rnd,icm] reward_model.icm.hidden_sizes=[1e9]",
        "ppo data.source=a.npz reward_model.type=trex reward_model.batch_size=1e9",
        "ppo data.source=a.npz reward_model.type=drex reward_model.episodes_per_level=1e9",
        "impala run.collectors=2 run.queue=1e9",
        "impala policy.learn.batch_size=1e9",
        "dqn policy.nstep=1e9",
        f"dqn replay.size={10**400}",
        "rainbow policy.distributional.atoms=1e9",
        "r2d2 policy.sequence.burn_in=1e9",
        "ngu policy.family.size=1e9",
        "cql policy.learn.action_samples=1e9",
        "td3-vae policy.vae.latent_size=1e9",
        "sil sil.size=1e10",
        "mbpo mbpo.model.members=1e6",
        "mb-mpo mb_mpo.horizon=1e9",
        "maml policy.collect.tasks=1e9",
        "mappo agents.policies.shared.model.hidden_sizes=[1e9]",
    ],
    ids=lambda command: command[:70],
)
def test_a_size_that_cannot_fit_is_named_as_the_config_is_read(command):
    name = command.split()[-1].partition("=")[0].removeprefix("agents.policies.shared.")
    with pytest.raises(ConfigError, match=rf"{re.escape(name)} is .* would take over .* has 16\.0 GB"):
        treadle.load_config(*command.split())


def test_a_large_number_that_takes_no_memory_is_let_through():
    cfg = treadle.load_config("ppo", "policy.learn.batch_size=1e9", "eval.num_envs=1e9", "run.env_steps=1e12")
    assert cfg.policy.learn.batch_size == 10**9
    assert all(treadle.load_config(preset) for preset in presets())


def test_a_size_that_only_the_observations_make_too_large_is_refused_before_the_first_step():
    class Wide(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 1, (25_000,)), gym.spaces.Discrete(2)

    # 32 bytes and an observation of 100,000 for each row
    with pytest.raises(ConfigError, match=r"replay.size is 1,000,000, which would take over 100\.0 GB"):
        treadle.train("dqn", "replay.size=1e6", env=Wide, out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize("shape", [(4, 84, 84), (84, 84, 4)])
def test_an_environments_own_stack_counts_as_one_frame_in_replay(shape):
    widths = widths_of(gym.spaces.Box(0, 255, shape, np.uint8), gym.spaces.Discrete(2))
    check_sizes(treadle.load_config("dqn", "replay.size=1e6"), widths)
    with pytest.raises(ConfigError, match=r"replay.size is 3,000,000, which would take over 21\.3 GB"):
        check_sizes(treadle.load_config("dqn", "replay.size=3e6"), widths)


def test_environments_that_cannot_all_fit_are_refused_after_the_first_few(monkeypatch):
    built = count()

    def heavy():
        memory.rss = 10**7 * next(built)
        return Counter()

    memory = SimpleNamespace(rss=0)
    monkeypatch.setattr("psutil.Process.memory_info", lambda process: memory)
    with task.start(cfg := config("dqn", "env.num_envs=5001")):
        envs = make_envs(cfg, env=heavy)
        with pytest.raises(ConfigError, match=r"5,001 environments would take about 50\.0 GB"):
            envs.reset()
    assert next(built) < 200


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_memory_that_runs_out_unforeseen_ends_a_command_with_one_message(allocate, monkeypatch, capsys):
    monkeypatch.setattr(cli, "app", lambda prog_name: allocate(10**17))
    monkeypatch.setattr(cli, "logging", SimpleNamespace(getLogger=cli.logging.Logger, INFO=0))  # leave the real one
    with pytest.raises(SystemExit) as ending:
        cli.main()
    assert ending.value.code == 2
    assert re.fullmatch(r"Error: Out of memory .*\n", capsys.readouterr().err)
