"""Which GPU each learner gets. None of this needs a real one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from engine import ConfigError, task
from engine.config.schema import RunSettings
from engine.runner.placement import learner_device, with_device_to_share
from tests.roles.parts import ROOT, train
from tests.roles.ray_nodes import two_nodes

DRIVER = """
import json, os, sys
from types import SimpleNamespace
import ray
from engine import ConfigError
from engine.config.schema import RunSettings
from engine.distributed.assignment import places
from engine.distributed import ray_cluster

class Worker:
    def __init__(self, *arguments):
        pass

    def fetch(self):
        return f"{os.environ['NODE_NAME']} {os.environ['CUDA_VISIBLE_DEVICES']}"

ray_cluster.WorkerActor = Worker

def further_learners(device, learners):
    run = RunSettings(device=device, learners=learners, cluster="auto")
    try:
        cluster = ray_cluster.RayCluster(run, None)
    except ConfigError as error:
        return str(error)
    links = [cluster.start(SimpleNamespace(role=role, router=router)) for role, router in places(run)[1:]]
    taken = ray.get([link.fetching for link in links], timeout=100)
    for link in links:
        link.close(0)
    cluster.close()
    return sorted(taken)

ray.init(sys.argv[1])
found = [further_learners("cuda:1", 4), further_learners("cuda", 3)]
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
found.append(further_learners("cuda", 3))
with open("found.json", "w") as file:
    json.dump(found, file)
"""


def test_on_ray_no_learner_gets_the_leads_gpu_or_anothers(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with two_nodes(gpus=(2, 1)) as ray:
        environment = {**os.environ, **ray.environment}
        path = {"PYTHONPATH": str(ROOT)}
        subprocess.run([sys.executable, "-c", DRIVER, ray.address], env=environment | path, check=True, timeout=240)
    too_many, lead_on_first, lead_sees_only_the_second = json.loads(Path("found.json").read_text())
    assert too_many.startswith("run.learners=4 needs a GPU for each learner, and beside the lead's Ray has 2.")
    assert lead_on_first == ["head 1", "other 0"]
    assert lead_sees_only_the_second == ["head 0", "other 0"]


def test_on_one_machine_learners_count_up_from_the_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    run = with_device_to_share(RunSettings(device="cuda:1", learners=2))
    assert [learner_device(run, rank) for rank in range(2)] == ["cuda:1", "cuda:2"]
    with pytest.raises(ConfigError, match="run.learners=3 needs a GPU for each learner, up to cuda:3, and this .* 3"):
        train("dqn", "run.device=cuda:1", "run.learners=3")


@pytest.mark.parametrize(("best", "taken"), [("cuda", "cuda"), ("mps", "cpu"), ("cpu", "cpu")])
def test_the_lead_settles_auto_for_all(best, taken, monkeypatch):
    monkeypatch.setattr("engine.runner.placement.best_device", lambda: best)
    assert with_device_to_share(RunSettings(device="auto", learners=2, cluster="auto")).device == taken


@pytest.mark.parametrize(("name", "why"), [("mps", "run.device=mps cannot be shared out"), ("cuda:x", "cannot use")])
def test_a_device_that_cannot_be_shared_out_is_refused_by_name(name, why):
    with pytest.raises(ConfigError, match=why):
        train("dqn", f"run.device={name}", "run.learners=2")
    assert task.settings.run.device == "cpu"
