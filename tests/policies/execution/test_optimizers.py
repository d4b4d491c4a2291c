"""`policy.learn.optimizer`, against torch's own."""

from contextlib import nullcontext

import pytest
import torch

import treadle
from engine import ConfigError
from engine.compiler.compilers import native_program
from engine.config.changes import refuse_changes
from engine.data.columns import Columns
from policies import PPOPolicy, SACPolicy
from policies.execution.optimizers import make_optimizer
from policies.execution.settings import OptimizerSettings
from tests.policies.batches import THREE, VECTOR, random_batch

TORCHS = {"adam": "Adam", "adamw": "AdamW", "radam": "RAdam", "rmsprop": "RMSprop", "sgd": "SGD"}
ADAMS = {"betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.3}
CHANGED = dict.fromkeys(["adam", "adamw", "radam"], ADAMS)
CHANGED["rmsprop"] = {"alpha": 0.8, "eps": 0.1, "momentum": 0.5, "weight_decay": 0.3}
CHANGED["sgd"] = {"momentum": 0.5, "weight_decay": 0.3}
RATE = 0.125


def ours(name, settings, *parameters):
    return make_optimizer(parameters, torch.tensor(RATE), OptimizerSettings(type=name, **settings))


@pytest.mark.parametrize("how", ["default", "changed", "compiled"])
@pytest.mark.parametrize("name", TORCHS)
def test_each_step_is_torchs_also_after_loading(name, how):
    settings, rng = {} if how == "default" else CHANGED[name], torch.Generator().manual_seed(0)
    weight, unused = torch.randn(2, 3, generator=rng), torch.ones(2)
    wanted = weight.clone()
    optimizer, theirs = (
        ours(name, settings, weight, unused),
        getattr(torch.optim, TORCHS[name])([wanted], RATE, **settings),
    )

    def step(given):
        optimizer.step([given["gradient"], None])
        return {"weight": weight}

    if how == "compiled":
        step = native_program(step, Columns(gradient=weight.numpy().copy()), nullcontext)
        assert not step._program.left_to_torch
    for count in range(12):  # RAdam's plain steps are the first 5
        if count == 3 and how != "compiled":
            state, optimizer = optimizer.state_dict(), ours(name, settings, weight, unused)
            optimizer.load_state_dict(state)
        wanted.grad = torch.randn(2, 3, generator=rng)
        step(Columns(gradient=wanted.grad.numpy() if how == "compiled" else wanted.grad))
        theirs.step()
        torch.testing.assert_close(weight, wanted, rtol=0, atol=2e-6)
    assert unused.tolist() == [1, 1]


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_weight_decay_spares_a_tuned_coefficient(name):
    weight, coefficient = torch.ones(1), torch.ones(())
    ours(name, {"weight_decay": 2}, coefficient, weight).step([torch.zeros(()), torch.zeros(1)])
    assert (weight.item(), coefficient.item()) == (0.75, 1)


def test_every_phase_has_it():
    policy = SACPolicy(VECTOR, THREE, {"model": {"hidden_sizes": []}, "learn": {"optimizer": {"type": "sgd"}}})
    assert [each.name for each in policy.optimizers.values()] == ["sgd"] * 3


def test_the_two_spellings_of_epsilon_are_one_setting():
    def trained(**learn):
        policy = PPOPolicy(VECTOR, THREE, {"learn": learn}, seed=0)
        policy.learn_on_batch(random_batch(policy))
        return [each.tolist() for each in policy.model.parameters()]

    assert trained(adam_epsilon=0.1) == trained(optimizer={"eps": 0.1}) != trained() == trained(optimizer={"eps": 1e-5})


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ppo adam_epsilon=0.1 optimizer.eps=0.2", "adam_epsilon and optimizer.eps are one setting.*=1e-05"),
        ("ppo adam_epsilon=0.1 optimizer.type=rmsprop", "adam_epsilon has no effect with optimizer.type=rmsprop"),
        ("dqn optimizer.type=sgd optimizer.eps=0.1", "optimizer.eps has no effect with optimizer.type=sgd"),
        ("dqn optimizer.type=rmsprop optimizer.betas=[0.1,0.2]", "optimizer.betas has no effect"),
        ("dqn optimizer.momentum=0.9", "optimizer.momentum has no effect .* use rmsprop or sgd"),
        ("dqn optimizer.betas=0.9", r"optimizer.betas: should be two numbers, such as \[0.9, 0.999\]"),
        ("dqn optimizer.betas=[0.9,1]", "optimizer.betas.1: should be less than 1"),
        ("dqn optimizer=adamw", "optimizer: should be a group of settings"),
        ("networked-pg optimizer.type=sgd", "optimizer: no such setting"),
        ("lin-ucb optimizer.type=sgd", "optimizer: no such setting"),
    ],
)
def test_mistakes_are_named(command, message):
    preset, *settings = command.split()
    with pytest.raises(ConfigError, match=f"policy.learn.*{message}"):
        treadle.load_config(preset, *(f"policy.learn.{each}" for each in settings))


def test_its_type_is_fixed_on_resume_even_in_a_run_from_before_the_setting():
    saved = treadle.load_config("ppo")
    refuse_changes(saved, treadle.load_config("ppo", "policy.learn.optimizer.weight_decay=0.1"))
    changed = treadle.load_config("ppo", "policy.learn.optimizer.type=adamw")
    with pytest.raises(ConfigError, match="policy.learn.optimizer.type cannot change"):
        refuse_changes(saved, changed)
    with pytest.raises(ConfigError, match="policy.learn.optimizer.type cannot change"):
        PPOPolicy(VECTOR, THREE, changed.policy).load_state_dict(PPOPolicy(VECTOR, THREE).state_dict())


def test_an_algorithm_may_have_another_by_default():
    kind = PPOPolicy.with_updates(defaults={"learn": {"optimizer": {"type": "sgd", "momentum": 0.9}}})
    assert kind(VECTOR, THREE).optimizers["model"].name == "sgd"
