"""What the learning checks share. A check counts only if its ablation, on the same budget, fails it."""

import json
from pathlib import Path

import numpy as np
import torch

import treadle

SEEDS = (0, 1, 2)  # --seed-offset moves them
SMALL = ("run.compile=false", "run.collectors=0", "env.num_envs=8", "eval.episodes=100")


def check(measure, passes, *, ablation):
    """`measure(seed)` must pass on two of the three seeds, and `ablation(seed)` must miss on two."""
    assert_mostly(measure, passes)
    assert_mostly(ablation, lambda value: not passes(value), "the ablation should miss")


def assert_mostly(measure, holds, claim="the check should pass"):
    values, verdicts = {}, []
    for seed in SEEDS:
        values[seed] = measure(seed)
        verdicts.append(bool(holds(values[seed])))
        if verdicts.count(verdicts[-1]) == 2:
            break
    report = f"{claim} on two of three seeds; by seed it gave {values}"
    print(report)  # pytest -rP shows the margins
    assert verdicts.count(True) == 2, report


def train(preset, seed, *assignments, **overrides):
    """A quiet run, evaluated once at the end."""
    return treadle.train(preset, "eval.every=null", *assignments, seed=seed, progress=False, **overrides)


def train_small(preset, seed, *assignments, **overrides):
    """A run on one of the tiny tasks, too short to repay compiling."""
    return train(preset, seed, *SMALL, *assignments, **overrides)


def logged(result, name):
    """The values that a run logged under this name, in order."""
    rows = map(json.loads, Path(result.run_dir, "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


def trained_model(result):
    return treadle.load(result.run_dir).policy.model.requires_grad_(False)


def rows(*observations):
    return torch.as_tensor(np.stack(observations), dtype=torch.float32)
