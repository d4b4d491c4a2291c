"""Opening a run folder that someone else made runs none of their code."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest

import treadle
from engine import ConfigError
from engine.config import documents
from engine.config.trust import TrustPolicy
from tests.resume.stopping import resume, small
from treadle.cli.commands import app
from treadle.inference.saved import evaluate_run

TELLTALE = "import pathlib; pathlib.Path({!r}).touch()\nfrom tests.helpers import Counter\n"
OPENERS = {"eval": lambda path, **given: evaluate_run(Path(path), 1, None, **given), "resume": resume}


@pytest.fixture(params=OPENERS)
def open_run(request, tmp_path):
    treadle.train("pg", *small("pg"), "run.env_steps=1", out="theirs", progress=False)
    yield OPENERS[request.param]
    assert not (tmp_path / "it-ran").exists()


def edit_config(**changes):
    path = Path("theirs/config.yaml")
    path.write_text(documents.to_yaml(documents.merge(documents.read_yaml(path), changes)))


def test_nothing_is_imported_from_the_run_folder(open_run, tmp_path, monkeypatch):
    for name in ("planted.py", "__init__.py"):
        Path("theirs", name).write_text(TELLTALE.format(str(tmp_path / "it-ran")))
    edit_config(env={"id": "theirs.planted:Counter"})
    with pytest.raises(ConfigError, match="inside the run folder"):
        open_run("theirs", trust=True)
    edit_config(env={"id": "planted:Counter"})
    monkeypatch.chdir("theirs")
    monkeypatch.syspath_prepend("")  # as in an interactive Python
    with pytest.raises(ConfigError, match="cannot import 'planted'"):
        open_run(".")
    assert sys.path[0] == ""


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("os:system", {"command": "touch it-ran"}),
        ("subprocess:Popen", {"args": ["touch", "it-ran"]}),
        ("torch:save", {"obj": 1, "f": "it-ran"}),
        ("treadle:train", {"preset": "pg", "out": "it-ran"}),
        ("mine:system", {"command": "touch it-ran"}),
    ],
)
def test_a_librarys_function_is_not_called_with_their_arguments(open_run, name, kwargs):
    Path("mine.py").write_text("from os import system")
    edit_config(env={"id": name, "kwargs": kwargs})
    with pytest.raises(ConfigError, match="--trust"):
        open_run("theirs")


def test_a_module_is_announced_before_it_is_imported(open_run, caplog, monkeypatch):
    Path("my_pole.py").write_text(
        "import logging, gymnasium\nlogging.getLogger('treadle').warning('imported')\n"
        "def make(text): logging.getLogger('treadle').warning(text); return gymnasium.make('CartPole-v1')"
    )
    monkeypatch.delitem(sys.modules, "my_pole", raising=False)
    edit_config(env={"id": "my_pole:make", "kwargs": {"text": "${oc.env:HOME} ${seed}"}})
    open_run("theirs")
    announcement, imported, text, *_ = caplog.messages
    assert "Importing the module 'my_pole', which env.id names" in announcement
    assert (imported, text) == ("imported", "${oc.env:HOME} ${seed}")


def test_treadles_own_module_is_not_announced(said, monkeypatch):
    monkeypatch.delitem(sys.modules, "treadle.envs", raising=False)
    TrustPolicy(Path("theirs")).before_import("treadle.envs", "env.id")
    assert not any(said("Importing"))


def test_trust_allows_a_librarys_function(open_run):
    edit_config(env={"id": "gymnasium:make", "kwargs": {"id": "CartPole-v1"}})
    with pytest.raises(ConfigError, match="--trust"):
        open_run("theirs")
    assert open_run("theirs", trust=True)


def test_an_environments_process_does_not_search_the_run_folder(tmp_path, monkeypatch):
    treadle.train("pg", *small("pg"), "run.env_steps=1", out="theirs", progress=False)
    Path("theirs/multiprocessing.py").write_text(f"open({str(tmp_path / 'it-ran')!r}, 'w')")
    edit_config(env={"subprocess": True})
    monkeypatch.chdir("theirs")
    assert evaluate_run(Path(), 1, None)["eval_return"] > 0
    assert not (tmp_path / "it-ran").exists()


def test_load_imports_nothing_for_a_built_in_policy(tmp_path):
    treadle.train("pg", *small("pg"), "run.env_steps=1", out="theirs", progress=False)
    Path("near.py").write_text(TELLTALE.format("it-ran"))
    edit_config(env={"id": "near:Counter", "wrappers": ["near:Counter"]}, reward_model={"type": "near:Counter"})
    assert treadle.load("theirs").act([0, 0, 0, 0]) in (0, 1)
    assert not Path("it-ran").exists()


def test_their_cluster_is_not_joined_and_their_links_are_not_written_through():
    treadle.train("pg", *small("pg"), "run.env_steps=1", out="theirs", progress=False)
    Path("precious").write_text("mine\n")
    Path("theirs/metrics.jsonl").unlink()
    Path("theirs/metrics.jsonl").symlink_to("../precious")
    edit_config(run={"cluster": "127.0.0.1:1", "learners": 2})
    with pytest.raises(ConfigError, match="names the Ray at 127.0.0.1:1"):
        resume("theirs")
    resume("theirs", "run.cluster=null", "run.learners=1", "run.env_steps=100")
    assert Path("precious").read_text() == "mine\n"


POLE = "import gymnasium\nfrom policies import PGPolicy\ndef make(): return gymnasium.make('CartPole-v1')\n"


@pytest.fixture
def sent(tmp_path):
    """Puts a run in `sent/runs/a`, and a module that tells if it is imported where the given name leads."""

    def send(module, **changes):
        treadle.train("pg", *small("pg"), "run.env_steps=1", out="theirs", progress=False)
        edit_config(**changes or {"env": {"id": f"{module}:make"}})
        shutil.move("theirs", "sent/runs/a")
        path = Path(*module.split(".")).with_suffix(".py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"open({str(tmp_path / 'it-ran')!r}, 'w').close()\n{POLE}")

    yield send
    for name in [name for name in sys.modules if name.partition(".")[0] in ("sent", "alias")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("module", "command"),
    [
        ("sent.runs.beside", "eval sent/runs/a"),
        ("sent.above", "train --resume sent/runs/a"),
        ("sent.code.apart", "collect sent/runs/a --episodes 1"),
        ("sent.above", "train sent/runs/a/config.yaml"),
        ("sent.above", "explain sent/runs/a/config.yaml"),
    ],
)
def test_code_that_came_with_a_run_needs_trust(sent, module, command):
    sent(module)
    with pytest.raises(ConfigError, match=f"env.id names '{module}'.* holds the run.*--trust"):
        app(command.split(), standalone_mode=False)
    assert not Path("it-ran").exists()
    app([*command.split(), "--trust"], standalone_mode=False)
    assert Path("it-ran").exists()


def test_a_policy_that_came_with_a_run_needs_trust_to_load(sent):
    sent("sent.above", policy={"type": "sent.above:PGPolicy"})
    with pytest.raises(ConfigError, match="--trust"):
        treadle.load("sent/runs/a")
    assert not Path("it-ran").exists()


def test_a_library_that_tries_for_a_package_does_not_get_their_folder(sent):
    sent("sent.__init__")
    with TrustPolicy(Path("sent/runs/a")).active(), pytest.raises(ImportError):
        importlib.import_module("sent")
    assert not Path("it-ran").exists()


@pytest.mark.parametrize("own_by", ["working in it", "importing it"])
def test_a_users_own_project_needs_no_trust(sent, own_by, monkeypatch):
    sent("sent.envs")
    run = Path("sent/runs/a").resolve()
    monkeypatch.chdir("sent") if own_by == "working in it" else importlib.import_module("sent")
    assert evaluate_run(run, 1, None)["eval_return"] >= 8
