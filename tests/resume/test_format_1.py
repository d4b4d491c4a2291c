"""Run folders that were stored in format 1 open and resume in every later version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import treadle
from engine import checkpoint
from engine.checkpoint import weights_sha256
from tests.resume.stopping import resume
from tests.roles.parts import rows_of

STORED = Path(__file__).with_name("format-1")
RESULTS = json.loads((STORED / "results.json").read_text())


@pytest.mark.parametrize("name", RESULTS)
def test_it_opens_and_resumes(name, workers, said):
    then = RESULTS[name]
    shutil.copytree(STORED / name, "run")
    agent = treadle.load("run")
    assert weights_sha256(agent.policy.get_weights()) == then["weights_sha256"]
    assert [agent.act(obs) for obs in then["observations"]] == then["actions"]
    assert treadle.load("run", best=True).policy.env_step == then["best_step"]

    before = checkpoint.load(checkpoint.latest(Path("run")))
    result = resume("run", f"run.env_steps={then['env_steps'] + 100}")
    assert result.env_steps >= then["env_steps"] + 100
    assert result.updates > then["updates"]
    assert result.weights_sha256 != then["weights_sha256"]
    assert rows_of("run")[0] == rows_of(STORED / name)[0]
    assert not any(said("new episodes") + said("afresh"))
    if replay := before["parts"].get("replay"):
        after = checkpoint.load(checkpoint.latest(Path("run")))["parts"]["replay"]
        assert after["rings"]["pushed"].sum() == result.env_steps
        first, again = (np.asarray(each["obs"]["observation"])[:50] for each in (replay, after))
        assert first.any()
        assert np.array_equal(first, again)
