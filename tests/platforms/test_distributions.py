"""The sdist, the wheel and a git URL each install into a new environment, and train on the compiled path."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.platforms.needs import needs_posix
from tests.roles.parts import ROOT

pytestmark = [pytest.mark.distributions, needs_posix]


def output(*command, **how):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, text=True, env=environment, **how).strip()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Made from the files that a commit would hold, so that nothing left by an earlier build can help."""
    tree, built = tmp_path_factory.mktemp("tree"), tmp_path_factory.mktemp("built")
    for name in output("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tree / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "--quiet"], ["add", "--all"], ["commit", "--message", "Release"]):
        output(*git, *arguments, cwd=tree)
    output(sys.executable, "-m", "build", "--outdir", built, tree)  # the sdist, and from that the wheel
    (sdist,), (wheel,) = built.glob("*.tar.gz"), built.glob("*.whl")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{tree.as_uri()}"}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Of an environment that gets only what Treadle requires."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True, symlinks=True)
    return folder / "bin"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_installs_and_trains_a_compiled_preset(kind, sources, programs, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", "compiled")
    output(programs / "pip", "uninstall", "--yes", "treadle")
    output(programs / "pip", "install", "--constraint", ROOT / "constraints.txt", sources[kind])
    assert output(programs / "treadle", "--version") == sources["wheel"].name.split("-")[1]
    trained = output(programs / "treadle", "train", "ppo-cartpole", "run.compile=true", "run.env_steps=3e4", "--json")
    assert json.loads(trained)["eval_return"] > 100  # random play gets 22
    assert len(list(Path("compiled").glob("*/*.so"))) >= 2  # for the update, and for acting
