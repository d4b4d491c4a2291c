"""A run is the same whatever has happened to its config file, or to torch's defaults."""

from pathlib import Path

import numpy as np
import pytest
import torch

import treadle
from tests.resume.stopping import ctrl_c_in, resume, small

PG = ("pg", *small("pg"), "run.env_steps=150", "policy.learn.learning_rate=0.0125")


def stopped():
    with ctrl_c_in(1):
        treadle.train(*PG, out="run", progress=False)
    return Path("run/config.yaml")


@pytest.mark.parametrize(
    ("end", "named"),
    [
        ("learning_rate: 0.01", "policy.learn.learning_rate (was 0.0125, is 0.01)"),
        ("  learn:\n", "policy.learn.epochs (was 1, is missing)"),
        ("seed: 0\n", "run.env_steps (was 150, is missing)"),
    ],
)
def test_a_config_that_is_cut_short_is_named_and_mended(end, named, said):
    whole = (path := stopped()).read_text()
    path.write_text(whole[: whole.index(end) + len(end)])
    assert treadle.load("run").policy.cfg.learn.learning_rate == 0.0125
    assert resume("run").weights_sha256 == treadle.train(*PG, progress=False).weights_sha256
    assert sum(said(named)) == 2
    assert path.read_text() == whole


def test_a_setting_that_was_taken_out_is_named_and_gets_its_default(said):
    (path := stopped()).write_text(path.read_text().replace("    learning_rate: 0.0125\n", ""))
    resume("run")
    assert sum(said("policy.learn.learning_rate (was 0.0125, is missing)")) == 1
    assert "learning_rate: 0.003" in path.read_text()


@pytest.fixture
def _default_dtype_put_back():
    yield
    torch.set_default_dtype(torch.float32)


class Padded(torch.nn.Module):
    """Makes a tensor of the default dtype as it acts."""

    def __init__(self, *spaces):
        super().__init__()
        self.layer = torch.nn.Linear(5, 2)

    def forward(self, obs):
        return self.layer(torch.cat([obs, torch.ones(len(obs), 1)], dim=1))


@pytest.mark.usefixtures("_default_dtype_put_back")
def test_a_default_of_float64_changes_nothing_and_stays_the_callers():
    own = {"policy": {"model": {"type": Padded}}, "progress": False}
    usual, obs = treadle.train(*PG, **own), np.full(4, 0.1, np.float32)
    action = treadle.load(usual.run_dir).act(obs)
    torch.set_default_dtype(torch.float64)
    with ctrl_c_in(1):
        treadle.train(*PG, out="run", **own)
    assert resume("run").weights_sha256 == usual.weights_sha256
    assert treadle.load("run").act(obs) == treadle.load("run", model=Padded()).act(obs) == action
    assert torch.get_default_dtype() is torch.float64
