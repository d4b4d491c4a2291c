import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "metric", "least", "own_metric"),
    [
        ("her", "final/success", 0.9, "reward/RndRewardModel"),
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
