"""What one process does needs nothing that macOS or Windows lacks."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import treadle
from engine import ConfigError, checkpoint, files, shell
from engine.checkpoint import store
from engine.compiler.native import building
from engine.distributed import local
from engine.extras import install_command
from tests.platforms.needs import needs_linux, needs_windows
from tests.resume.stopping import resume, small
from tests.roles.parts import ROOT, wait_for
from treadle.experiments.variants import choices_in

DQN = ("dqn", *small("dqn"))
# Its observations are stored in blocks, which checkpoints share and later remove.
SAVING = (*DQN, "replay.size=5000", "env.frame_stack=4", "run.checkpoint_every=50", "run.keep_checkpoints=1")


def train(*settings, **overrides):
    return treadle.train(*settings, progress=False, **overrides)


@pytest.fixture
def on_windows(monkeypatch):
    """For Treadle's modules alone, since the libraries are this system's."""
    for module in (building, files, local, shell):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))


@needs_linux
def test_the_commands_work_without_what_only_linux_has():
    short = "pg run.env_steps=1 eval.episodes=1 policy.collect.episodes=1 --seeds 1"
    commands = [
        f"train {' '.join(SAVING)} run.env_steps=200 --out é",
        "train --resume é run.env_steps=400",
        "eval é --json",
        "export é",
        "plot é",
        f"compare {short} run.name=a:b env.id=CartPole-v1,treadle.envs:Lock",
        f"sweep {short} policy.learn.learning_rate=1e-4..1e-2:log --trials 2",
    ]
    program = [sys.executable, "-X", "warn_default_encoding", "-m", "tests.platforms.without_linux"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([*program, *commands], capture_output=True, encoding="cp1252", env=environment)
    assert done.returncode == 0, done.stderr
    (evaluated,) = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert evaluated["weights_sha256"] == train(*SAVING, "run.env_steps=400").weights_sha256
    made = ["é/agent.onnx", "é/curves.png", "runs/compare-a-b-*/returns.png", "runs/sweep-pg-*/best.yaml"]
    assert [len(list(Path().glob(pattern))) for pattern in made] == [1, 1, 1, 1]


def test_a_killed_command_resumes_exactly():
    command = [sys.executable, "-m", "treadle", "train", *SAVING, "run.env_steps=1e9", "--out", "run"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: any(int(each.name[-10:]) > 8 for each in store.listed(Path("run"))))
        finally:
            kill_with_children(process)
    steps = checkpoint.load(checkpoint.latest(Path("run")))["counters"]["env_step"]
    length = f"run.env_steps={steps + 100}"
    assert resume("run", length).weights_sha256 == train(*SAVING, length).weights_sha256


def kill_with_children(process):
    """On Windows, a virtual environment's Python starts the real one as its child."""
    children = psutil.Process(process.pid).children(recursive=True)
    for each in [*children, process]:
        each.kill()
    psutil.wait_procs(children)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_as_notepad_and_powershell_write_it(encoding):
    text = "extends: pg\r\nrun:\r\n  name: é\r\n  init_from: C:\\runs\\new\r\n"
    Path("mine.yaml").write_bytes(text.encode(encoding))
    run = treadle.load_config("mine.yaml").run
    assert (run.name, run.init_from) == ("é", r"C:\runs\new")


def test_a_drive_letter_is_not_taken_for_a_module_or_a_key():
    assert treadle.load_config("bc", r"data=C:\data\new.npz").data.source == r"C:\data\new.npz"
    assert choices_in(r"data.source=C:\a.npz,D:\b.npz") == [r"data.source=C:\a.npz", r"data.source=D:\b.npz"]


def test_windows_refuses_roles_by_name_and_leaves_no_folder(on_windows):
    with pytest.raises(ConfigError, match="Roles on one machine need Linux or macOS.*run.collectors=0"):
        train("impala", out="run")
    assert not Path("run").exists()


def test_windows_runs_eagerly_whatever_compiler_it_has(on_windows, said):
    assert train(*DQN, "run.compile=auto").updates > 0
    assert said("WSL") == [True]
    with pytest.raises(ConfigError, match="Cannot compile.*WSL"):
        train(*DQN, "run.compile=true")


def test_commands_are_quoted_for_windows_shells(on_windows):
    assert install_command("box2d") == 'pip install "box2d>=2.3.10" pygame-ce'
    assert [*map(shell.quoted, [r"C:\runs\a", r"C:\my runs"])] == [r"C:\runs\a", r'"C:\my runs"']


def test_on_windows_a_move_waits_for_a_file_that_is_open(on_windows, monkeypatch):
    refusals, replace = [PermissionError] * 3, Path.replace

    def scanned(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", scanned)
    files.write_whole(Path("file"), b"new")
    assert (Path("file").read_bytes(), refusals) == (b"new", [])


def test_a_checkpoint_that_cannot_be_removed_stays_whole_until_it_can(monkeypatch):
    def refuse(*_):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", refuse)
        whole = train(*SAVING, out="run")
    first, *later = store.listed(Path("run"))
    assert later
    assert resume(first).weights_sha256 == whole.weights_sha256
    assert len(store.listed(Path("run"))) == 1


@needs_windows
def test_files_that_another_program_has_open_do_not_stop_a_run():
    train(*SAVING, "run.env_steps=200", out="run")
    first = checkpoint.latest(Path("run"))
    with (first / "state.json").open("rb"), Path("run/config.yaml").open("rb") as config:
        threading.Timer(2, config.close).start()
        result = resume("run", "run.env_steps=400")
    assert result.weights_sha256 == train(*SAVING, "run.env_steps=400").weights_sha256
