"""What a run was given from Python is saved under a name that a new process can find."""

import importlib
import sys
from pathlib import Path

import pytest

import treadle
from engine import ConfigError
from engine.config import imports
from engine.config.documents import read_yaml
from policies import PGPolicy
from tests.resume.stopping import resume, small

CODE = """
import gymnasium as gym
from policies import PGPolicy

Tuned = PGPolicy.with_updates(defaults={"learn": {"epochs": 2}})

class Pole(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

class Tasks:
    class Inner(Pole): ...
"""


@pytest.fixture
def mine(monkeypatch):
    Path("my_names.py").write_text(CODE)
    monkeypatch.setattr(imports, "_registered", {})
    yield importlib.import_module("my_names")
    sys.modules.pop("my_names", None)


def train(**overrides):
    treadle.train("pg", *small("pg"), "run.env_steps=1", out="run", progress=False, **overrides)
    return read_yaml(Path("run/config.yaml"))


def resumed_as_in_a_new_process():
    imports._registered.clear()
    del sys.modules["my_names"]
    return resume("run", "run.env_steps=100")


@pytest.mark.parametrize("name", ["policies:PGPolicy", "my_names:Tuned"])
def test_a_built_policy_is_saved_by_where_it_is_found(mine, name):
    assert train(policy=mine.Tuned if "Tuned" in name else PGPolicy)["policy"]["type"] == name
    assert resumed_as_in_a_new_process().env_steps >= 100
    assert (type(treadle.load("run").policy) is PGPolicy) == ("Tuned" not in name)


def test_a_variant_that_no_module_holds_is_not_taken_for_the_built_in(mine):
    train(policy=PGPolicy.with_updates(defaults={"learn": {"epochs": 2}}))
    with pytest.raises(ConfigError, match="cannot be imported"):
        resumed_as_in_a_new_process()


def test_the_spelling_of_older_runs_opens(mine):
    train(policy="policies.built:PGPolicy")
    assert resumed_as_in_a_new_process().env_steps >= 100
    assert type(treadle.load("run").policy) is PGPolicy
    with pytest.raises(ConfigError, match="pass the class again"):
        treadle.load_config("pg", policy="policies.built:Mine")


def test_a_class_that_is_defined_again_resumes_and_the_first_keeps_its_name(mine):
    first, name = mine.Pole, treadle.load_config("pg", env=mine.Pole).env.id
    train(env=importlib.reload(mine).Pole)
    assert imports.resolve(name, "env.id") is first is not mine.Pole
    assert resumed_as_in_a_new_process().env_steps >= 100


def test_a_class_inside_another_resumes(mine):
    assert train(env=mine.Tasks.Inner)["env"]["id"] == "my_names:Tasks.Inner"
    assert resumed_as_in_a_new_process().env_steps >= 100
