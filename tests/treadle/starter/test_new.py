import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import treadle
from engine import ConfigError
from treadle.cli import commands
from treadle.starter import write_project


@pytest.fixture(autouse=True)
def own_modules(monkeypatch):
    monkeypatch.delitem(sys.modules, "my_parts", raising=False)
    yield
    sys.modules.pop("my_parts", None)


def test_its_config_and_its_script_train_from_another_folder(monkeypatch):
    write_project(folder := Path("my project"))
    short = ["run.env_steps=256", "eval.episodes=1"]
    rows = []
    treadle.train(folder / "config.yaml", *short, out="trained", progress=False, on_metrics=rows.append)
    assert rows[-1]["reward/VisitCounts"] > 0
    monkeypatch.setattr(sys, "argv", ["train.py", *short])
    runpy.run_path(str(folder / "train.py"), run_name="__main__")
    assert treadle.load(next(Path("runs").iterdir())).policy.env_step == 256


def test_its_own_tests_pass():
    write_project(Path("mine"))
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd="mine", capture_output=True, text=True)
    assert "3 passed" in done.stdout, done.stdout


def test_it_is_never_written_over():
    first, *_ = write_project(Path("mine"))
    first.unlink()
    with pytest.raises(ConfigError, match="there already"):
        write_project(Path("mine"))
    assert not first.exists()


def test_the_suggested_command_does_not_read_a_projects_name_as_an_option(capsys):
    commands.new(Path("-x"))
    assert "  cd ./-x\n" in capsys.readouterr().out
