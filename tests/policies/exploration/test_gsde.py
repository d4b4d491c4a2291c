"""gSDE's variance on hand-worked numbers, and its noise against that."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from engine import ConfigError
from engine.compiler.native.building import missing_compiler
from policies import PPOGSDEPolicy, SACGSDEPolicy
from tests.policies.batches import THREE, VECTOR
from tests.policies.continuous.test_continuous import ARM, LINE

POLICIES = [SACGSDEPolicy, PPOGSDEPolicy]
PLANE = spaces.Box(-9, 9, (2,))


def linear(policy_class, space=LINE, **keywords):
    """The observation is the features. The means are 0, and the noise's weights have deviations of 0.03 and 0.02."""
    cfg = {"noise_period": 3, "model": {"hidden_sizes": []}}
    cfg |= {"explore": {"random_steps": 0}} if policy_class is SACGSDEPolicy else {}
    policy = policy_class(PLANE, space, cfg, seed=0, **keywords)
    body = policy.model.actor.body
    with torch.no_grad():
        body.layers[0].weight.zero_(), body.layers[0].bias.zero_()
        body.log_std.copy_(torch.tensor([[0.03], [0.02]]).log())
    return policy


def played(policy, observations, rows=1):
    state, actions = np.tile(policy.get_initial_state(), (rows, 1)), []
    for obs in observations:
        action, state, _ = policy.compute_actions(np.tile(np.float32(obs), (rows, 1)), state)
        actions.append(np.arctanh(action) if isinstance(policy, SACGSDEPolicy) else action)
    return np.array(actions)


@pytest.mark.parametrize("policy_class", POLICIES)
def test_the_noise_has_the_deviation_that_the_losses_assume(policy_class):
    policy = linear(policy_class, spaces.Box(-1, 1, (2,)))
    assert policy.model(torch.tensor([[1.0, 2.0]]))[0, 2:].exp().tolist() == pytest.approx([0.05] * 2, rel=1e-3)
    (noise,) = played(policy, [[1, 2]], rows=8000)
    assert noise.std(0) == pytest.approx([0.05] * 2, rel=0.04)
    assert (noise.mean() / 0.05, np.corrcoef(noise.T)[0, 1]) == pytest.approx((0, 0), abs=0.04)


@pytest.mark.parametrize("policy_class", POLICIES)
def test_the_noise_is_one_linear_function_of_the_features_for_a_period(policy_class):
    first, second, both, redrawn, again = played(linear(policy_class), [[1, 0], [0, 1], [2, -3], [1, 0], [1, 0]], 500)
    assert both == pytest.approx(2 * first - 3 * second, abs=1e-6)
    assert abs(np.corrcoef(first[:, 0], redrawn[:, 0])[0, 1]) < 0.15
    assert (again == redrawn).all()


def test_ppos_gaussian_is_on_the_environments_scale_and_evaluation_has_no_noise():
    policy, obs = linear(PPOGSDEPolicy, ARM), np.float32([[1, 2]])
    expected = [5, 1, math.log(5 * 0.05), math.log(2 * 0.05)]
    assert policy.compute_actions(obs, np.zeros((1, 2), np.float32))[2]["behaviour"][0] == pytest.approx(expected, 1e-3)
    assert policy.compute_actions(obs, explore=False)[0].tolist() == [[5, 1]]


@pytest.mark.parametrize(("policy_class", "learns"), [(SACGSDEPolicy, True), (PPOGSDEPolicy, False)])
def test_only_sac_learns_its_features_through_the_deviation_and_limits_its_mean(policy_class, learns):
    policy, obs = linear(policy_class), torch.tensor([[1.0, 2.0]], requires_grad=True)
    slope = torch.autograd.grad(policy.model(obs)[0, 1], obs)[0][0].tolist()
    assert slope == pytest.approx([0.36 * learns, 0.32 * learns], rel=1e-3)  # feature * variance / 0.05²
    nn.init.constant_(policy.model.actor.body.layers[0].bias, 7)
    assert policy.model(obs)[0, 0] == (2 if learns else 7)


@pytest.mark.skipif(missing_compiler() is not None, reason="needs a C++ compiler")
@pytest.mark.parametrize("policy_class", POLICIES)
def test_compiled_acting_is_eager_acting(policy_class):
    eager, compiled = (linear(policy_class, compile=mode) for mode in (False, True))
    observations = [[1, step] for step in range(7)]
    assert played(compiled, observations, 4) == pytest.approx(played(eager, observations, 4), abs=1e-6)
    assert compiled.compile_plan.compiles_acting


@pytest.mark.parametrize(
    ("policy_class", "space", "cfg", "message"),
    [
        *((each, THREE, {}, "is not a Box") for each in POLICIES),
        *((each, LINE, {"model": {"type": nn.Identity}}, "cannot take your network") for each in POLICIES),
        (SACGSDEPolicy, LINE, {"explore": {"correlation": 0.5}}, "correlation would have no effect"),
        (PPOGSDEPolicy, LINE, {"model": {"memory": "gru"}}, "memory would have no effect"),
        (PPOGSDEPolicy, LINE, {"bonus_head": {}}, "bonus_head would have no effect"),
    ],
)
def test_refusals(policy_class, space, cfg, message):
    with pytest.raises(ConfigError, match=message):
        policy_class(VECTOR, space, cfg)
