import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

import treadle
from engine import ConfigError
from tests.platforms.needs import needs_linux
from tests.roles.parts import TREADLE, alive, wait_for
from tests.roles.ray_nodes import kill, two_nodes
from tests.treadle.experiments.test_sweep import SMALL, swept
from treadle.experiments.comparing import compare
from treadle.experiments.sweeping import _Pruner
from treadle.experiments.variants import variants_of

pytestmark = needs_linux  # Ray joins several nodes only there

PARTS = """
import os, time
from pathlib import Path

def wait(ctx, notes: str):
    '''Halfway, on Ray, until it is told to go on.'''
    if "NODE_NAME" not in os.environ:
        return
    with Path(notes).with_name(".steps").open("a") as steps:
        print(ctx.env_step, file=steps)
    if ctx.env_step == 100:
        Path(notes, f"{os.environ['NODE_NAME']} {os.getpid()}").touch()
        while not Path(notes, "go").exists():
            time.sleep(0.05)
"""
CONFIG = """
extends: a2c
env.num_envs: 1
policy.collect.steps_per_env: 10
policy.learn.learning_rate: [[0, 1e-3], [100%, 0]]
run: {env_steps: 200, checkpoint_every: 20, compile: false}
eval: {every: 20, episodes: 1}
stages.wait: {type: "waiting_parts:wait", kwargs: {notes: NOTES}}
"""


def test_a_study_is_spread_over_two_nodes_and_survives_a_kill_and_the_loss_of_one(tmp_path):
    """The user's module is beside the config, in a folder that must be uploaded."""
    for folder in (notes := tmp_path / ".notes", Path("project")):
        folder.mkdir()
    Path("project/waiting_parts.py").write_text(PARTS)
    Path("project/run.yaml").write_text(CONFIG.replace("NOTES", str(notes)))

    def waiting():
        return [note.name.split() for note in sorted(notes.iterdir())]

    with two_nodes() as ray:
        command = [TREADLE, "compare", "project/run.yaml", "policy.gae_lambda=0.5,1", f"run.cluster={ray.address}"]
        command += ["--seeds", "1", "--jobs", "2", "--out", "study", "--json"]
        how = {"env": {**os.environ, **ray.environment}, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        for is_last in (False, True):
            notes.with_name(".steps").write_text("")
            with subprocess.Popen(command, text=True, **how) as driver:
                try:
                    wait_for(lambda: len(waiting()) == 2 or driver.poll() is not None, seconds=300)
                    assert [node for node, _ in waiting()] == ["head", "other"], driver.stdout.read()
                    actors = [psutil.Process(int(pid)) for _, pid in waiting()]
                    assert len(list(Path("study").glob("*/*/checkpoints/iteration-0000000008"))) == 2
                    if is_last:
                        kill(ray.other)
                        (notes / "go").touch()
                        printed = driver.communicate(timeout=300)[0]
                finally:
                    driver.kill()
            wait_for(lambda actors=actors: not alive(actors))
            for note in notes.iterdir():
                note.unlink()
    assert "Resuming it (1 of 3)" in printed
    assert {int(step) for step in notes.with_name(".steps").read_text().split()} == set(range(90, 201, 10))
    for variant in json.loads(Path("study/comparison.json").read_text())["variants"]:
        alone = treadle.train("project/run.yaml", variant["label"], progress=False)
        (run,) = variant["runs"]
        assert run["weights_sha256"] == alone.weights_sha256
        logged = [treadle.read_runs(each)[["env_step", "eval/return"]] for each in (run["run_dir"], alone.run_dir)]
        assert logged[0].equals(logged[1])
        assert treadle.load_config(Path(run["run_dir"], "config.yaml")).run.cluster is None


def test_a_sweep_on_ray_is_pruned_from_here_and_gives_a_config_that_trains_alone(monkeypatch):
    monkeypatch.setattr(_Pruner, "__call__", lambda self, row: self._trial.number == 1 and prune(self._trial))

    def prune(trial):
        trial.set_user_attr("pruned", True)
        return True

    summary = swept("env.kwargs.wage=0.0..1.0", "run.cluster=local", "run.env_steps=64", jobs=None)
    assert [row["state"] for row in summary["trials"]] == ["complete", "complete", "pruned"]
    assert summary["trials"][0]["mean_return"] == pytest.approx(summary["trials"][0]["settings"]["env.kwargs.wage"])
    assert sorted(treadle.read_runs("sweep").groupby("run_dir").env_step.max() == 64) == [False, True, True]
    assert treadle.train(summary["best_config"], progress=False).env_steps == 64


def test_a_cluster_without_room_for_a_run_is_refused():
    settings = [
        *SMALL,
        "env.kwargs.wage=0,1",
        "run.cluster=local",
        "run.device=cuda",
        f"run.threads={os.cpu_count() + 1}",
    ]
    with pytest.raises(ConfigError, match=r"no node has the \d+ CPU and 1 GPU"):
        compare(variants_of("a2c", settings, 1), Path("study"))
