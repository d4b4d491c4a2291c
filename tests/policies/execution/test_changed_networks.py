"""A network that is changed between two compiled calls."""

import sys

import pytest
import torch
from torch import nn

from engine import TreadleError, task
from engine.compiler.native.building import missing_compiler
from engine.compiler.native.program import Program
from policies import DQNPolicy
from tests.policies.batches import THREE, VECTOR, observations
from tests.policies.execution.test_checks import assert_same_as_eager, scaled, trained

pytestmark = pytest.mark.skipif(missing_compiler() is not None, reason="needs a C++ compiler")


def layers():
    def make_model(policy):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())
        model.register_buffer("scale", torch.ones(()))
        model.handle = model[1].register_forward_hook(lambda layer, given, made: made / 2)
        return model

    return {**scaled(lambda policy, batch: policy.model.scale), "make_model": make_model}


def at(changes):
    return lambda policy, update: changes[update](policy.model) if update in changes else None


CHANGES = {
    "a layer is replaced": lambda model: model.__setitem__(1, nn.ReLU()),
    "a layer is added": lambda model: model.insert(2, nn.Tanh()),
    "a layer is removed": lambda model: model.pop(3),
    "a weight is replaced": lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(4))),
    "a weight is removed": lambda model: setattr(model[0], "bias", None),
    "a hook is added": lambda model: model[0].register_forward_pre_hook(lambda layer, given: 3 * given[0]),
    "a hook is removed": lambda model: model.handle.remove(),
    "a gradient gets a hook": lambda model: model[0].weight.register_hook(torch.neg),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_parts_are_never_stale(change, said):
    assert_same_as_eager(layers, between=at({4: CHANGES[change]}))
    assert said("has gained, lost or replaced") == [True]


def test_a_hook_that_comes_and_goes_and_another_network_change_nothing(said):
    changes = {3: lambda model: model.register_forward_hook(print).remove(), 4: lambda model: nn.Linear(2, 2)}
    assert assert_same_as_eager(layers, between=at(changes)).compile_plan.compiles
    assert said("") == []


def test_a_hook_on_a_built_in_network_takes_effect(said):
    with task.start({"seed": 0}):
        policy = DQNPolicy(VECTOR, THREE, {}, compile=True)
    for wanted in (None, None, None, None, 1, 2):
        if wanted is not None:
            policy.model.register_forward_hook(lambda model, given, made, row=wanted: 0 * made + torch.eye(3)[row])
        actions = policy.compute_actions(observations(VECTOR, 9), explore=False)[0]
        assert wanted is None or set(actions) == {wanted}
    assert said("has gained, lost or replaced") == [True]


@pytest.mark.parametrize(("updates", "warnings"), [([4], []), (range(1, 10), [True])])
def test_a_buffers_data_is_followed_with_a_warning_if_that_is_slow(updates, warnings, said):
    changes = dict.fromkeys(updates, lambda model: setattr(model.scale, "data", model.scale + 1))
    assert assert_same_as_eager(layers, between=at(changes), updates=10).compile_plan.compiles
    assert said("is recorded again each time") == warnings


def test_only_so_many_ways_to_freeze_are_compiled(monkeypatch):
    monkeypatch.setattr(sys.modules["policies.execution.compiled"], "_MOST_FORMS", 2)
    made, make = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *given, **how: made.append(1) or make(*given, **how))
    changes = {2: lambda model: model[0].requires_grad_(False), 4: lambda model: model[2].bias.requires_grad_(False)}
    assert_same_as_eager(layers, between=at(changes))
    assert len(made) == 2


def test_a_frozen_layer_rests_until_it_is_unfrozen(said):
    seen = []

    def between(policy, update):
        policy.model[0].requires_grad_(update not in (4, 5))
        seen.append([policy.model[index].weight.tolist() for index in (0, 2)])

    assert assert_same_as_eager(layers, between=between, updates=8).compile_plan.compiles
    moved = [[seen[update][layer] != seen[update + 1][layer] for update in range(11, 15)] for layer in (0, 1)]
    assert (moved, said("")) == ([[True, False, False, True], [True] * 4], [])


def test_what_freezing_cannot_do_is_said(said):
    def make_model(policy):
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False))

    hooks = {**scaled(lambda policy, batch: 1), "make_model": make_model}
    trained(lambda: hooks, "auto", between=at({4: nn.Module.requires_grad_}))
    assert said("were frozen when its optimiser was made") == [True]
    with pytest.raises(TreadleError, match="leave some unfrozen"):
        trained(layers, False, between=at({2: lambda model: model.requires_grad_(False)}))
