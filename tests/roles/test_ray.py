import socket
import sys
from pathlib import Path

import psutil
import pytest

from engine import ConfigError
from tests.platforms.needs import needs_linux
from tests.roles.parts import alive, command, rows_of, train, wait_for
from tests.roles.ray_nodes import kill, two_nodes

pytestmark = needs_linux  # Ray joins several nodes only there

ENVIRONMENT = """
import os
from pathlib import Path
import gymnasium as gym
from engine import task

def make(notes):
    if task.router.node_id:
        Path(notes, f"{os.environ['NODE_NAME']} {os.getpid()}").write_text(__file__)
    return gym.make("CartPole-v1")
"""
PARTS = """
from torch import nn
from engine import stage

@stage(roles=["collector"])
def mark(ctx, value: int = 7):
    ctx.log("mark", value)

class Encoder(nn.Linear):
    def __init__(self, observation_space):
        super().__init__(observation_space.shape[0], 3)
"""
SCRIPT = """
from pathlib import Path
from engine import task
from treadle import load_config
from treadle.training import use_recipe

def stop_when_told(ctx):
    if task.router.node_id == 0 and Path("stop").exists():
        task.finish = True

def main():
    env = {"id": "my_env:make", "kwargs": {"notes": NOTES}}
    cfg = load_config("ppo-cartpole", "run.compile=false", "run.env_steps=1e9", "eval.every=null", env=env)
    with task.start(cfg):
        use_recipe(cfg)
        task.use(stop_when_told)
        task.run()
"""


def test_a_script_runs_on_two_nodes_and_survives_the_loss_of_one(tmp_path):
    """In lockstep, so it goes on only once the lost collector is back. Then a killed driver must leave no actor."""
    notes = tmp_path / ".notes"
    notes.mkdir()
    Path("my_env.py").write_text(ENVIRONMENT)
    Path("script.py").write_text(f"NOTES = {str(notes)!r}\n{SCRIPT}")

    def workers_on(node):
        return alive([psutil.Process(pid) for pid in pids_on(node) if psutil.pid_exists(pid)])

    def pids_on(node):
        return [int(note.name.split()[1]) for note in notes.glob(f"{node} *")]

    with two_nodes() as ray:
        options = ("--collectors", "2", "--cluster", ray.address)
        with command("run", "script.py", *options, **ray.environment) as lead:
            assert (len(workers_on("head")), len(workers_on("other"))) == (1, 1)
            assert not any(Path(note.read_text()).is_relative_to(tmp_path) for note in notes.iterdir())  # uploaded
            kill(ray.other)
            wait_for(lambda: len(workers_on("head")) == 2 or lead.poll() is not None)
            before = rows_of("run")[-1]["env_step"]
            wait_for(lambda: rows_of("run")[-1]["env_step"] > before + 2000 or lead.poll() is not None)
            Path("stop").touch()
            assert lead.wait(60) == 0, Path("stderr").read_text()
        assert Path("stderr").read_text().count("Restarting it (1 of 3)") == 1
        assert "final/return" in rows_of("run")[-1]
        wait_for(lambda: not workers_on("head"), seconds=5)

        Path("run").rename(".run")
        Path("stop").unlink()
        with command("run", "script.py", "--learners", "2", "--cluster", ray.address, **ray.environment) as lead:
            actors = workers_on("head")
            assert len(actors) == 1
            assert rows_of("run")[-1]["train_iter"] > 0
            lead.kill()
            wait_for(lambda: not alive(actors), seconds=5)


def test_a_ray_of_its_own_gives_the_weights_of_shared_memory_and_leaves_nothing():
    """Also with a stage and an encoder of the user's, from a module that must be uploaded."""
    Path("on_ray.py").write_text(PARTS)
    settings = ("a3c", "run.collectors=1", "run.lockstep=true", "run.env_steps=200", "policy.model.memory_size=8")
    settings += ("stages.mark={type: 'on_ray:mark', after: StepCollector}", "policy.model.encoder=on_ray:Encoder")
    before = set(psutil.Process().children(recursive=True))
    on_ray = train(*settings, "run.cluster=local")
    assert on_ray.weights_sha256 == train(*settings).weights_sha256
    assert rows_of(on_ray.run_dir)[-1]["mark"] == 7
    wait_for(lambda: not alive(set(psutil.Process().children(recursive=True)) - before), seconds=5)


def test_an_address_with_no_ray_gets_a_message_and_no_run_folder():
    with socket.socket() as nobody:  # bound but not listening
        nobody.bind(("127.0.0.1", 0))
        with pytest.raises(ConfigError, match="cannot use Ray at '127.0.0.1"):
            train("dqn", "run.collectors=1", f"run.cluster=127.0.0.1:{nobody.getsockname()[1]}")
    assert not Path("runs").exists()


def test_without_ray_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "engine.distributed.ray_cluster")
    with pytest.raises(ConfigError, match="pip install 'ray"):
        train("dqn", "run.collectors=1", "run.cluster=local")
