"""The settings of the dense layers: activation, norm, first weights, and the critics' sizes and number."""

from contextlib import nullcontext
from typing import get_args

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import treadle
from engine import ConfigError
from engine.compiler.compilers import native_program
from engine.config.documents import expand
from engine.data.columns import Columns
from policies import BCPolicy, DDPGPolicy, DQNPolicy, PPOPolicy, R2D2Policy, SACPolicy, TD3Policy
from policies.core.warm_start import take_weights
from policies.networks.layers import ACTIVATIONS, BatchNorm
from policies.networks.settings import Activation
from tests.policies.batches import THREE, VECTOR, random_batch

LINE = spaces.Box(-1, 1, (1,))
PIXELS = spaces.Box(0, 255, (8, 8), np.uint8)
ROOT = 2**0.5


def built(kind, actions=THREE, seen=VECTOR, others=None, **model):
    return kind(seen, actions, {"model": {"hidden_sizes": [4], **model}, **(others or {})}, seed=0)


def dense(network):
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear)]


def widths(network):
    return [layer.out_features for layer in dense(network)]


def test_activations_by_hand():
    wanted = {"tanh": -0.761594, "relu": 0, "elu": -0.632121, "gelu": -0.158655, "silu": -0.268941}
    wanted |= {"leaky_relu": -0.01, "mish": -0.303401}
    assert {name: ACTIVATIONS[name](torch.tensor(-1.0)).item() for name in get_args(Activation)} == pytest.approx(
        wanted, abs=1e-6
    )


def test_activations_and_layer_norm_are_compiled_with_their_gradients():
    norm = nn.LayerNorm(9)
    nn.init.uniform_(norm.weight)

    def function(given):
        x, results = given["x"].requires_grad_(), {}
        for name, layer in {**ACTIVATIONS, "norm": norm}.items():
            results[name] = layer(x)
            inputs = [x, *norm.parameters()] if layer is norm else [x]
            grads = torch.autograd.grad((results[name] * given["weight"]).sum(), inputs)
            results |= {f"{name} gradient {index}": grad for index, grad in enumerate(grads)}
        return results

    x = np.float32([[-100, -20, -3, -1e-3, 0, 0.5, 3, 20, 100], np.linspace(-2, 3, 9)])
    given = Columns(x=x, weight=np.float32(np.cos(np.arange(18)).reshape(2, 9)))
    program = native_program(function, given, nullcontext)._program
    assert not program.left_to_torch
    got = {name: torch.from_numpy(each) for name, each in program(given).items()}
    wanted = function({name: torch.from_numpy(each) for name, each in given.items()})
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("noisy", [False, True])
def test_the_norm_comes_before_the_activation(noisy):
    body = built(DQNPolicy, others={"noisy": noisy}, hidden_sizes=[2], norm="layer").model.body
    with torch.no_grad():
        for layer in body.layers:
            nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
    assert body(torch.tensor([[5.0, 1, 0]]))[0].tolist() == pytest.approx([1, 0, 0, 0], abs=1e-5)  # relu([1, -1])


def test_a_lone_row_is_scaled_by_the_running_statistics_and_leaves_them():
    norm = BatchNorm(1, eps=1e-12, momentum=1)
    assert norm(torch.tensor([[0.0], [2], [4]])).sum().item() == pytest.approx(0, abs=1e-6)
    assert (norm(torch.tensor([[8.0]])).item(), norm.running_mean.item()) == (3, 2)


def test_acting_and_targets_use_running_statistics_and_a_target_gets_them_as_it_moves():
    learn = {"target_period": 2, "target_period_unit": "updates"}
    policy = built(DQNPolicy, others={"learn": learn}, norm="batch")
    online, target = (each.body.activations[0].norm for each in (policy.model, policy.target))
    batch = random_batch(policy)
    assert not online.running_mean.any()
    policy.learn_on_batch(batch)
    assert (bool(online.running_mean.all()), bool(target.running_mean.any())) == (True, False)
    policy.learn_on_batch(batch)
    assert torch.equal(online.running_mean, target.running_mean)


@pytest.mark.parametrize("kind", [DDPGPolicy, SACPolicy])
def test_the_actor_is_judged_by_the_critics_running_statistics(kind):
    policy = built(kind, LINE, norm="batch")
    policy.learn_on_batch(random_batch(policy))
    norm = policy.model.critics[0].body.activations[0].norm
    assert (norm.num_batches_tracked, norm.training) == (1, True)  # the critic's own loss alone counted a batch


@pytest.mark.parametrize(
    ("policy", "gains"),
    [
        (lambda init: built(DQNPolicy, init=init), [ROOT, 1]),
        (lambda init: built(DQNPolicy, others={"noisy": True}, init=init), [ROOT, 1]),
        (lambda init: built(DDPGPolicy, LINE, init=init), [ROOT, 0.01, ROOT, 1]),
        (lambda init: built(PPOPolicy, init=init), [ROOT, 0.01, ROOT, 1]),
        (lambda init: built(PPOPolicy, seen=PIXELS, init=init), [ROOT, 0.01, 1]),
        (lambda init: built(R2D2Policy, init=init), [ROOT, ROOT, 1]),
    ],
)
def test_first_weights(policy, gains):
    def layers(init):
        model = policy(init).model
        return [layer for layer in dense(model) if layer not in dense(getattr(model, "memory", nn.Identity()))]

    for layer, gain in zip(layers("orthogonal"), gains, strict=True):
        assert torch.linalg.svdvals(layer.weight).tolist() == pytest.approx([gain] * min(layer.weight.shape), rel=1e-4)
        assert not layer.bias.any()
    for layer in layers("uniform"):
        assert layer.bias.all()
        assert layer.weight.abs().max() <= layer.in_features**-0.5


def test_actor_and_critic_have_sizes_of_their_own():
    for seen in (VECTOR, PIXELS):
        model = built(PPOPolicy, seen=seen, critic_hidden_sizes=[5, 6]).model
        assert (widths(model.actor), widths(model.critic)) == ([4, 3], [5, 6, 1])
        assert hasattr(model, "forward_with_value") == (seen is PIXELS)
    model = built(TD3Policy, LINE, critic_hidden_sizes=[5, 6]).model
    assert (widths(model.actor), widths(model.critics)) == ([4, 1], [5, 6, 1] * 2)


def test_the_lowest_of_all_critics_counts():
    policy = built(DDPGPolicy, LINE, others={"critics": 3})
    with torch.no_grad():
        for critic, value in zip(policy.target.critics, [5, 7, 2], strict=True):
            critic.body.layers[-1].weight.zero_(), critic.body.layers[-1].bias.fill_(value)
    assert policy.learn_on_batch(random_batch(policy))["critic/next_value"] == 2


def test_a_cloned_actor_with_a_norm_starts_one_with_a_shared_trunk():
    source, policy = (built(kind, seen=PIXELS, norm="layer") for kind in (BCPolicy, PPOPolicy))
    nn.init.constant_(source.model.actor.activations[0].norm.weight, 3)
    take_weights(policy, source.state_dict(), {}, "bc")
    obs = torch.arange(64, dtype=torch.uint8).view(1, 8, 8)
    assert torch.equal(policy.model(obs), source.model(obs))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        *((f"{name} model.norm=batch", "norm=batch .*layer") for name in ("a3c", "r2d2", "maml", "cql", "moa-ppo")),
        ("networked-pg model.norm=batch", "norm=batch cannot work here"),
        ("ppo model.memory=gru model.critic_hidden_sizes=[3]", "critic_hidden_sizes has no effect beside a memory"),
        ("mappo model.critic_hidden_sizes=[]", "critic_hidden_sizes is empty"),
        *((f"{name} model.critic_hidden_sizes=[3]", "critic_hidden_sizes: no such") for name in ("dqn", "pg", "bc")),
        ("sac twin=false critics=2", "twin=false and critics=2 disagree.*policy.twin=true"),
        ("ddpg twin=true critics=5", "twin=true and critics=5 disagree"),
        ("dqn critics=2", "critics: no such setting"),
        ("sac critics=1e9", "critics is 1,000,000,000, which .*would take over"),
        ("ppo model.critic_hidden_sizes=[1e6,1e6]", r"critic_hidden_sizes is \[1000000, 1000000\], which would take"),
    ],
)
def test_what_cannot_work_is_refused_as_the_config_is_read(command, message):
    preset, *settings = command.split()
    with pytest.raises(ConfigError, match=message):
        treadle.load_config(preset, *(f"policy.{each}" for each in settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.hidden_sizes": [], "model.norm": "layer"}, "norm is that of the dense layers, and this .* has none"),
        ({"model.critic_hidden_sizes": []}, "critic_hidden_sizes is empty"),
    ],
)
def test_what_needs_a_layer_is_refused_without_one(settings, message):
    with pytest.raises(ConfigError, match=f"policy.model.{message}"):
        SACPolicy(VECTOR, LINE, expand(settings))
