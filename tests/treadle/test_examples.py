import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import treadle
from tests.roles.parts import rows_of

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "metric", "least", "own_metric"),
    [
        pytest.param("her", "final/success", 0.9, "reward/RndRewardModel", marks=pytest.mark.learning),
        ("custom_middleware", "final/return", 100, "stopwatch/seconds"),  # random play scores about 22
        ("custom_loss", "final/return", 60, "train/penalty"),
        ("custom_reward_model", "final/success", 1, "reward/VisitCounts"),
    ],
)
def test_each_example_runs_and_learns(name, metric, least, own_metric, tmp_path):
    done = subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (metrics,) = tmp_path.glob("runs/*/metrics.jsonl")
    last = json.loads(metrics.read_text().splitlines()[-1])
    assert last[metric] >= least
    assert own_metric in last


def test_the_her_example_learns_a_smaller_task(monkeypatch, tmp_path):
    smaller = "env.kwargs.bits=6", "run.env_steps=3000", "run.compile=false", "policy.model.hidden_sizes=[64]"
    load_config = treadle.load_config
    monkeypatch.setattr(treadle, "load_config", lambda *given: load_config(*given, *smaller))
    runpy.run_path(str(EXAMPLES / "her.py"), run_name="__main__")
    (folder,) = tmp_path.glob("runs/*")
    assert rows_of(folder)[-1]["final/success"] >= 0.9
