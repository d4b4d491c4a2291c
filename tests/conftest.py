import gc
import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from engine import ConfigError
from tests.learning import checks
from tests.roles import forking
from tests.roles.parts import alive, shared_memory

torch.set_num_threads(1)
os.environ["TREADLE_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache" / "compiled")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with Ctrl-C ignored
collect_ignore = ["roles"] if sys.platform == "win32" else []


def pytest_runtest_setup(item):
    if "lunarlander" in item.name and find_spec("Box2D") is None:
        pytest.skip("needs the extra box2d, which is not built for every Python and processor")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ConfigError as error:
        if sys.platform == "win32" and "need Linux or macOS" in str(error):
            pytest.skip("needs roles, which Windows does not have")
        raise


def pytest_addoption(parser):
    parser.addoption("--device", help="a real device for tests/devices, such as cuda, mps or auto; else a stand-in")
    parser.addoption("--seed-offset", type=int, default=0, help="the first of the learning checks' three seeds")


def pytest_configure(config):
    checks.SEEDS = tuple(range(first := config.getoption("--seed-offset"), first + 3))


@pytest.fixture
def said(caplog):
    """For each warning that Treadle has given so far, whether it holds this text."""
    return lambda text: [text in record.message for record in caplog.records if record.name == "treadle"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Runs write under the current folder, and users' modules are looked for there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.fixture(autouse=True)
def quoted_for_sh(monkeypatch):
    """So that a test can expect one text of a message on every system."""
    monkeypatch.setattr("engine.shell.sys", SimpleNamespace(platform="linux"))


@pytest.fixture
def workers(monkeypatch):
    """Workers start quickly. However the test's runs end, they must leave no process and no shared memory."""
    if sys.platform != "linux":  # where forking torch is not safe, and there is no /proc to look in
        yield
        return
    forking.start_server()
    monkeypatch.setattr("engine.distributed.local.Popen", forking.ForkedProcess)
    before = set(psutil.Process().children(recursive=True))
    yield
    assert alive(set(psutil.Process().children(recursive=True)) - before) == []
    if shared_memory():
        gc.collect()
    assert shared_memory() == []
