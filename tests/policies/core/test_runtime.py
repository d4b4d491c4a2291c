"""A policy is handed what it knows of its run."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn

import policies
import treadle
from engine import ConfigError, Task
from policies import A2CPolicy, DQNPolicy, Runtime
from policies.core import runtime
from tests.policies.batches import THREE, VECTOR

BRIEF = ("run.env_steps=20", "policy.collect.steps_per_env=20", "env.num_envs=1", "eval.episodes=1")


class Encoder(nn.Linear):
    def __init__(self, observation_space, cfg):
        super().__init__(observation_space.shape[0], cfg.seed)


class Network(nn.Sequential):
    def __init__(self, observation_space, action_space, cfg):
        super().__init__(nn.Linear(observation_space.shape[0], cfg.seed), nn.Linear(cfg.seed, action_space.n))


def with_own_cfg(observation_space, action_space, cfg=None):
    network = nn.Linear(3, 3)
    network.cfg = cfg
    return network


def test_only_one_module_reads_the_task_or_sets_threads():
    def reaches_out(path):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        names = {each.name for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names}
        names |= {node.attr for node in nodes if isinstance(node, ast.Attribute)} - {"task"}  # also a column's name
        return names & {"task", "current_task", "set_num_threads"}

    assert [path.name for path in Path(policies.__file__).parent.rglob("*.py") if reaches_out(path)] == ["runtime.py"]


def test_a_given_runtime_takes_the_place_of_the_task():
    seeded = DQNPolicy(VECTOR, THREE, seed=7)
    with Task().start({"seed": 1, "run": {"compile": False}}):
        given = DQNPolicy(VECTOR, THREE, runtime=Runtime(seed=7, env_steps=10**6, learns=False))
        assert not DQNPolicy(VECTOR, THREE).compile_plan.compiles_acting
        assert not DQNPolicy(VECTOR, THREE, compile=False, runtime=given.runtime).compile_plan.compiles_acting
        given.prepare()
    torch.testing.assert_close(given.get_weights(), seeded.get_weights(), rtol=0, atol=0)
    assert given.rng.random() == seeded.rng.random()
    assert (given.compile_plan.compiles, given.compile_plan.compiles_acting) == (False, True)


@pytest.mark.parametrize(("threads", "width", "expected"), [(None, 1000, 3), (None, 900, 1), (2, 1000, 2)])
def test_a_large_model_gets_threads_unless_the_config_sets_them(threads, width, expected, monkeypatch):
    monkeypatch.setattr(runtime, "usable_cores", lambda: 3)
    with Task().start({"run": {"threads": threads}}):
        DQNPolicy(VECTOR, THREE, {"model": {"hidden_sizes": [width, width]}})
        assert torch.get_num_threads() == expected


@pytest.mark.parametrize(
    ("model", "weight"), [({"encoder": Encoder}, "encoder.module.weight"), ({"type": Network}, "0.weight")]
)
def test_an_encoder_or_a_network_that_names_cfg_gets_it_in_training_and_when_loaded(model, weight):
    result = treadle.train("pg", *BRIEF, "seed=5", policy={"model": model})
    assert treadle.load(result.run_dir).policy.get_weights()[weight].shape == (5, 4)
    with pytest.raises(ConfigError, match="cfg is missing"):
        DQNPolicy(VECTOR, THREE, {"model": model}, runtime=Runtime())


@pytest.mark.parametrize("kwargs", [{}, {"cfg": {"depth": 2}}])
def test_a_networks_own_argument_called_cfg_stays_its_own(kwargs):
    cfg = {"model": {"type": with_own_cfg, "kwargs": kwargs}}
    assert DQNPolicy(VECTOR, THREE, cfg, runtime=Runtime(cfg={"seed": 1})).model.cfg == kwargs.get("cfg")


def test_batch_norm_is_refused_where_collectors_only_send_gradients():
    with pytest.raises(ConfigError, match="norm=batch cannot work with the recipe gradients"):
        treadle.train("a2c", *BRIEF, "recipe=gradients", "policy.model.norm=batch")
    with pytest.raises(ConfigError, match="norm=batch cannot work with the recipe gradients"):
        A2CPolicy.with_updates(recipe="gradients")(VECTOR, THREE, {"model": {"norm": "batch"}})
