import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from policies.algorithms import BUILT_IN
from tests.platforms.needs import needs_posix

TREADLE = str(Path(sys.executable).with_name("treadle"))


def treadle(*arguments, command=(TREADLE,), **environment):
    return subprocess.run([*command, *arguments], capture_output=True, text=True, env=os.environ | environment)


def test_train_then_eval(tmp_path):
    trained = treadle("train", "ppo-cartpole", "run.env_steps=3000", "--out", "[red] é", "seed=1", "--json")
    result = json.loads(trained.stdout)
    assert {"env_steps", "updates", "eval_return", "train_seconds", "weights_sha256", "run_dir"} <= result.keys()
    assert (result["env_steps"], result["updates"], result["run_dir"]) == (3072, 240, str(tmp_path / "[red] é"))
    assert all(text in trained.stderr for text in ("Return of training episodes", "StepCollector", "µs a call"))
    assert "Warning" not in trained.stderr
    assert result.pop("findings") == {}
    assert json.loads(treadle("eval", "[red] é", "--json").stdout) == result
    assert result["weights_sha256"] in treadle("eval", "[red] é", "--episodes", "1").stdout


def test_a_compiler_that_does_not_work_is_reported_once_and_training_goes_on(tmp_path):
    settings = ("run.env_steps=3000", "policy.learn.updates_per_step=0.7", "policy.model.hidden_sizes=[4]")
    done = treadle("train", "dqn", *settings, CXX="false", TREADLE_CACHE_DIR=str(tmp_path / "cache"))
    assert (done.returncode, done.stderr.count("runs eagerly"), "Traceback" in done.stderr) == (0, 1, False)


def test_version():
    assert treadle("--version").stdout.strip() == version("treadle")


def test_list():
    names = sorted(path.stem for path in (Path(__file__).parents[3] / "configs").glob("*.yaml"))
    assert {"ppo-cartpole", *BUILT_IN} <= set(names)
    assert json.loads(treadle("list", "--json").stdout) == names
    assert [line.split()[0] for line in treadle("list").stdout.splitlines()] == names


def test_explain_shows_stages_roles_and_fields_and_writes_nothing(tmp_path):
    lines = treadle("explain", "dqn-her-bitflip", "reward_model.type=rnd").stdout.splitlines()
    rows = [line.strip(" │├└─┌▶").split() for line in lines]
    assert ["StepCollector", "collector", "trajectories"] in rows
    assert ["reward_estimator", "learner", "train_data", "train_data"] in rows
    assert "strategy: future" in treadle("explain", "dqn-her-bitflip", "--config").stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train ppo-cartpol", "Did you mean 'ppo-cartpole'"),
        ("train ppo env.id=Nope-v0", "unknown environment 'Nope-v0'"),
        ("train dqn env.id=Pendulum-v1", "needs a Discrete action space"),
        pytest.param("train dqn her.strategy=final", "HER needs a Dict observation", marks=needs_posix),
        ("train ppo run.device=abacus", "run.device"),
        ("train bc", "Set data.source"),
        ("eval nowhere", "not a run folder"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_no_run_folder(arguments, message, tmp_path):
    done = treadle(*arguments.split())
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", ["--help", "list", "train ppo policy.gamam=1", "train marwil"])
def test_quick_commands_do_not_import_torch(arguments):
    imported = treadle(*arguments.split(), PYTHONPROFILEIMPORTTIME="1").stderr
    assert ("typer" in imported, "torch" in imported) == (True, False)


def test_a_users_file_with_one_of_our_names_is_pointed_out(tmp_path):
    (tmp_path / "engine.py").write_text("class Mine: pass")
    (tmp_path / "my_env.py").write_text("from engine import Mine")
    by_module = treadle("list", command=(sys.executable, "-m", "treadle"))
    for done in (by_module, *(treadle("train", "ppo", f"env.id={name}:Mine") for name in ("engine", "my_env"))):
        assert (done.returncode, "Traceback" in done.stderr) == (2, False)
        assert "engine.py has the same name as Treadle's package 'engine'" in done.stderr


def test_a_mistake_is_found_without_the_settings_of_other_algorithms():
    script = "import sys, treadle; treadle.load_config('ppo'); print(*sys.modules)"
    loaded = treadle(script, command=(sys.executable, "-c")).stdout.split()
    assert [name in loaded for name in ("policies.on_policy.settings", "policies.continuous.settings")] == [True, False]
