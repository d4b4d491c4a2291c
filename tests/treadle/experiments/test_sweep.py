import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import treadle
from engine import ConfigError
from tests.recordings import played, saved
from tests.resume.stopping import ctrl_c_in
from treadle.experiments import jobs, sweeping
from treadle.experiments.metrics import final_value
from treadle.experiments.search_space import Range, search_space


class Paying(gym.Env):
    """Pays `wage`, whatever is done."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, wage=0.0):
        self.wage = wage

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.wage, True, False, {}


SMALL = [f"env.id={__name__}:Paying", "env.num_envs=1", "policy.collect.steps_per_env=4", "run.env_steps=16"]
SMALL += ["eval.episodes=1", "eval.num_envs=1", "eval.every=4"]


def swept(*searched, out="sweep", trials=3, seeds=1, jobs=1, prune=True):
    space = search_space("a2c", [*SMALL, *(searched or ["env.kwargs.wage=0.0..1.0"])])
    return sweeping.sweep(space, Path(out), trials, seeds, jobs, prune)


def test_ranges_and_choices_as_they_are_written():
    written = ["policy.gae_lambda=0..1", "policy.learn.epochs = 1 .. 1e1", "policy.learn.learning_rate=1e-4..1e-2:log"]
    space = search_space("ppo", [*written, "policy.model.hidden_sizes=[8,8],[16]", "run.name=a..b"])
    assert list(space.open.values()) == [
        Range(0, 1, log=False, whole=False),
        Range(1, 10, log=False, whole=True),
        Range(1e-4, 1e-2, log=True, whole=False),
        ["[8,8]", "[16]"],
    ]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("policy.gae_lambda=0.5..2", "With policy.gae_lambda=2"),
        ("policy.gae_lambda=1..0", "from a lower"),
        ("policy.gae_lambda=0..1:log", "above 0"),
        ("policy.gae_lamda=0..1", "gae_lambda"),
        ("seed=0..5", "--seeds"),
        ("seed=1", "a range or choices"),
    ],
)
def test_mistakes_show_before_any_run(assignment, message):
    with pytest.raises(ConfigError, match=message):
        search_space("ppo", [assignment])


def test_poor_trials_are_pruned_and_the_best_config_trains():
    summary = swept(trials=12)
    wages = {row["name"]: row["settings"]["env.kwargs.wage"] for row in summary["trials"]}
    pruned = [row["name"] for row in summary["trials"] if row["state"] == "pruned"]
    assert len(wages) == 12
    assert pruned
    assert all(json.loads(Path("sweep", name, "seed-0/result.json").read_text())["env_steps"] < 16 for name in pruned)
    unscored = [name for name in wages if final_value(Path("sweep", name, "seed-0"), "eval/return") is None]
    assert unscored == pruned
    treadle.train(resume=(carried_on := Path("sweep", pruned[0], "seed-0")), progress=False)
    assert final_value(carried_on, "eval/return") == pytest.approx(wages[pruned[0]])
    best = treadle.train(summary["best_config"], progress=False).eval_return
    assert best == pytest.approx(max(wages.values())) == summary["trials"][0]["mean_return"]


def test_a_stopped_search_goes_on_with_the_trial_that_it_was_in(monkeypatch):
    usual, calls = jobs.result_of, []

    def stopping(cfg, run_dir, *rest, **options):
        calls.append((run_dir.parent.name, cfg.seed, cfg.env.kwargs["wage"]))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return usual(cfg, run_dir, *rest, **options)

    monkeypatch.setattr(jobs, "result_of", stopping)
    with pytest.raises(KeyboardInterrupt):
        swept(seeds=2)
    assert Path("sweep/best.yaml").exists()
    assert sorted(row["name"] for row in swept(seeds=2)["trials"]) == ["trial-0", "trial-1", "trial-2"]
    assert calls[4:6] == calls[2:4]
    with pytest.raises(ConfigError, match="another search"):
        swept("env.kwargs.wage=0.0..2.0", seeds=2)


def test_ctrl_c_in_a_trial_names_the_command_that_goes_on_with_the_search(said):
    with ctrl_c_in(1):
        swept()
    assert any(said("Later, give the same command with --out"))
    assert not any(said("--resume"))


def test_a_trial_that_diverges_is_a_finding():
    rows = swept("env.kwargs.wage=1,.nan", trials=6)["trials"]
    assert {(row["label"], row["state"]) for row in rows} == {
        ("env.kwargs.wage=1", "complete"),
        ("env.kwargs.wage=.nan", "failed"),
    }


def test_a_value_that_the_run_refuses_does_not_block_the_search():
    searched = f"env.id={__name__}:Paying,Nowhere-v0"
    with pytest.raises(ConfigError, match="With env.id=Nowhere-v"):
        swept("env.id=Nowhere-v0,Nowhere-v1", out="hopeless")
    for _ in range(6):  # it ends the command until a trial has finished
        with suppress(ConfigError):
            rows = swept(searched, trials=8)["trials"]
    assert {(row["settings"]["env.id"] == "Nowhere-v0", row["state"]) for row in rows} == {
        (False, "complete"),
        (True, "failed"),
    }


def test_demonstrations_go_to_the_trials_that_read_them():
    source = f"data.source={saved(played(gym.make('CartPole-v1'), 1))}"
    space = search_space("ppo", ["reward_model.type=none,gail", "policy.gae_lambda=0..1", source])
    assert not space.open["policy.gae_lambda"].whole
    assert "data" not in space.config(space.first())
    with pytest.raises(ConfigError, match="data.source would have no effect"):
        search_space("ppo", ["policy.gae_lambda=0..1", source])


def test_the_folder_is_quoted_for_the_shell(said, caplog):
    caplog.set_level("INFO", "treadle")
    swept(out="my $weep", trials=1)
    assert any(said(f"--out '{Path('my $weep').resolve()}' to go on"))


@pytest.mark.learning
def test_ctrl_c_while_the_processes_start_is_quiet():
    # Under `python -m`, a Ctrl-C that lands inside an exec() of an import ends the process by the signal itself.
    command = [Path(sys.executable).with_name("treadle"), "sweep", "a2c", "policy.gae_lambda=0..1", "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert "If this is stopped" in process.stderr.readline()
        time.sleep(0.7)
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130


@pytest.mark.learning
def test_processes_share_the_trials(capfd, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    rows = swept("env.kwargs.wage=0.0..1.0", trials=100, jobs=2, prune=False)["trials"]
    assert len({row["name"] for row in rows}) == len({row["label"] + str(row["mean_return"]) for row in rows}) == 100
    assert "trial-" in capfd.readouterr().err  # only the other process logs to stderr here


def test_a_search_of_the_first_release_goes_on():
    swept(trials=1)
    study = sweeping._Search(None, Path("sweep"), 0, 0, False).study()
    *space, config = json.loads(study.user_attrs["search"])
    for now, released in [
        ("  frame_padding: first\n", ""),
        ("compile: null", "compile: false"),
        ("rewards: auto", "rewards: false"),
    ]:
        assert now in config
        config = config.replace(now, released)
    study.set_user_attr("search", json.dumps([*space, config]))
    assert len(swept(trials=2)["trials"]) == 2
    with pytest.raises(ConfigError, match="differs in policy.gae_lambda"):
        swept("env.kwargs.wage=0.0..1.0", "policy.gae_lambda=0.5")
