"""A tiny task to teach, and runs of it that a person could label."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import treadle
from tests.roles.parts import wait_for

ROOT = Path(__file__).parents[2]
TASK = ("env.id=treadle.envs:Navigation", "env.kwargs.steps=10", "eval.episodes=1", "eval.every=null")
TASK += ("run.compile=false", "run.env_steps=200", "run.log_every=20", "policy.model.hidden_sizes=[8]")
SAC = ("sac", *TASK, "policy.collect.steps_per_env=7", "policy.learn.warmup_steps=20", "policy.learn.batch_size=8")
SAC += ("policy.learn.updates_per_step=0.1",)
SMALL = {"labels": 12, "round_labels": 3, "segment_length": 5, "updates": 1, "hidden_sizes": "[8]"}
TAUGHT = (*SAC, "reward_model.type=preferences", *(f"reward_model.{key}={value}" for key, value in SMALL.items()))


def taught(*settings, **overrides):
    return treadle.train(*TAUGHT, *settings, progress=False, **overrides)


def answers_in(run_dir):
    return {int(path.stem): path.read_text().strip() for path in sorted(Path(run_dir, "labels").glob("*.txt"))}


def last_logged(run_dir, name):
    rows = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row][-1]


@contextmanager
def command(*arguments):
    """`treadle train`, once it has printed its `link`."""
    said, environment = Path("stderr"), {**os.environ, "PYTHONPATH": str(ROOT)}
    with said.open("w") as stderr:
        run = subprocess.Popen([sys.executable, "-m", "treadle", "train", *arguments], stderr=stderr, env=environment)
    try:
        wait_for(lambda: run.poll() is not None or re.search(r"http://\S+/\n", said.read_text()))
        assert run.poll() is None, said.read_text()
        run.link = re.search(r"http://\S+/", said.read_text())[0]
        yield run
    finally:
        run.kill()
        run.wait()
