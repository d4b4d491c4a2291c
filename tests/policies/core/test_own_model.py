"""The user's own network, from a config."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import treadle
from engine import ConfigError, task
from policies import DQNPolicy, PPOPolicy
from tests.policies.batches import THREE, VECTOR


class Wide(nn.Module):
    def __init__(self, observation_space, action_space, width=4):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(*observation_space.shape, width), nn.Tanh())
        self.actor, self.critic = nn.Linear(width, action_space.n), nn.Linear(width, 1)

    def forward(self, obs):
        return self.actor(self.body(obs))

    def value(self, obs):
        return self.critic(self.body(obs)).squeeze(1)


@pytest.mark.parametrize(("preset", "named"), [("ppo", "my_nets:Wide"), ("dqn", Wide)])
def test_it_is_trained_saved_and_loaded(preset, named):
    Path("my_nets.py").write_text(f"from {__name__} import Wide\n")
    settings = ["run.env_steps=40", "policy.collect.steps_per_env=40", "env.num_envs=1", "eval.episodes=1"]
    settings += ["policy.learn.warmup_steps=0"] * (preset == "dqn")
    own = {"model": {"type": named, "kwargs": {"width": 7}}, "normalize": {"observations": True}}
    result = treadle.train(preset, *settings, "run.compile=false", policy=own, progress=False)
    agent = treadle.load(result.run_dir)
    untrained = type(agent.policy)(agent.observation_space, agent.action_space, own, seed=0).model
    assert (type(agent.policy.model), untrained.actor.in_features) == (Wide, 7)
    assert not torch.equal(agent.policy.model.actor.weight, untrained.actor.weight)
    assert agent.act(np.zeros(4)) in (0, 1)


def test_its_weights_depend_on_the_seed_alone():
    first, again, other = (PPOPolicy(VECTOR, THREE, {"model": {"type": Wide}}, seed=seed).model for seed in (0, 0, 1))
    assert [torch.equal(first.actor.weight, each.actor.weight) for each in (again, other)] == [True, False]


@pytest.mark.parametrize("consent", [False, None, True])
def test_it_is_compiled_unless_that_is_refused(consent):
    with task.start({"seed": 0}):
        assert DQNPolicy(VECTOR, THREE, {"model": {"type": Wide, "compile": consent}}).compile_plan.compiles_acting == (
            consent is not False
        )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"type": "Wide"}, "policy.model.type: should be module:Name"),
        ({"type": f"{__name__}:Narrow"}, "policy.model.type: .*has no 'Narrow'"),
        ({"type": Wide, "kwargs": {"depth": 2}}, "policy.model.kwargs.depth: Wide takes no such keyword"),
        ({"type": nn.Linear(3, 3)}, "give it a class or a function"),
        ({"type": lambda *spaces: 3}, "Have it return a torch.nn.Module"),
        ({"type": lambda *spaces: nn.Linear(3, 3)}, r"needs a method value\(obs\)"),
        ({"kwargs": {"width": 2}}, "kwargs has no effect unless policy.model.type"),
        ({"compile": True}, "compile has no effect unless policy.model.type"),
    ],
)
def test_mistakes_are_named(model, message):
    with pytest.raises(ConfigError, match=message):
        PPOPolicy(VECTOR, THREE, {"model": model})
