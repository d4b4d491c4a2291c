"""The built-in convolutions, against their papers' networks."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces

import treadle
from engine import ConfigError
from engine.compiler.native.building import missing_compiler
from policies import DQNPolicy, PQNPolicy
from policies.networks.images import ChannelNorm, IMPALAEncoder, MinAtarEncoder
from tests.policies.batches import THREE, random_batch


def weights_in(network):
    return sum(each.numel() for each in network.parameters())


def test_impalas_network_has_fifteen_convolutions_and_a_dense_layer():
    encoder = IMPALAEncoder(spaces.Box(0, 255, (64, 64, 3), np.uint8))
    sections = (27 + 1) * 16 + 4 * (144 + 1) * 16, (144 + 1) * 32 + 4 * (288 + 1) * 32, 5 * (288 + 1) * 32
    assert weights_in(encoder) == sum(sections) + (8 * 8 * 32 + 1) * 256
    assert encoder(torch.zeros(2, 64, 64, 3, dtype=torch.uint8)).shape == (2, 256)


@torch.no_grad()
def test_a_section_pools_and_then_adds_two_residual_blocks():
    encoder = IMPALAEncoder(spaces.Box(-9, 9, (1, 1, 5)), channels=(1,), features=3)
    for layer, (scale, bias) in zip(encoder.layers, [(1, 0), (1, -2), (2, 0), (-1, 5), (1, 0)], strict=True):
        layer.weight.copy_(F.pad(torch.full((1, 1, 1, 1), scale), [1] * 4))
        layer.bias.fill_(bias)
    encoder.dense.weight.copy_(torch.eye(3))
    encoder.dense.bias.zero_()
    # Pooled: -1, 1, 4. The first block adds 2 relu(relu(x) - 2): -1, 1, 8. The second adds relu(5 - relu(x)).
    assert encoder(torch.tensor([[[[-1.0, -3, 0, 1, 4]]]])).tolist() == [[4, 5, 8]]


def test_minatars_network_takes_planes_of_flags_as_they_are():
    encoder = MinAtarEncoder(spaces.Box(0, 1, (10, 10, 4), bool))
    assert weights_in(encoder) == (36 + 1) * 16 + (8 * 8 * 16 + 1) * 128
    assert encoder.planes(torch.ones(1, 10, 10, 4, dtype=torch.bool)).equal(torch.ones(1, 4, 10, 10))


def test_a_convolutions_layer_norm_is_over_each_pixels_channels():
    normalized = ChannelNorm(2)(torch.tensor([[[[1.0, 50]], [[3, 10]]]]))
    assert normalized.flatten().tolist() == pytest.approx([-1, 1, 1, -1], abs=1e-4)


def test_impala_needs_a_section():
    model = {"encoder": {"type": "impala", "kwargs": {"channels": []}}}
    with pytest.raises(ConfigError, match="channels"):
        DQNPolicy(spaces.Box(0, 255, (8, 8), np.uint8), THREE, {"model": model})


@pytest.mark.learning  # it is slow to compile
@pytest.mark.skipif(missing_compiler() is not None, reason="needs a C++ compiler")
def test_impalas_network_compiles_to_what_it_gives_eagerly(said):
    model = {"encoder": {"type": "impala", "kwargs": {"channels": [4], "features": 8}}}
    image, cfg = spaces.Box(0, 255, (8, 8, 3), np.uint8), {"model": model, "learn": {"batch_size": 32}}
    eager, compiled = (PQNPolicy(image, THREE, cfg, seed=0, compile=mode) for mode in (False, True))
    for seed in range(8):
        batch = random_batch(eager, seed=seed)
        torch.testing.assert_close(eager.learn_on_batch(batch), compiled.learn_on_batch(batch), rtol=1e-3, atol=2e-5)
    torch.testing.assert_close(eager.get_weights(), compiled.get_weights(), rtol=0, atol=2e-5)
    assert compiled.compile_plan.compiles
    assert said("") == []


@pytest.mark.parametrize(
    ("preset", "package", "shape"), [("pqn-atari", "envpool", (4, 84, 84)), ("pqn-minatar", "minatar", (10, 10, 4))]
)
def test_a_preset_trains_on_its_own_game(preset, package, shape):
    pytest.importorskip(package)
    short = ["env.num_envs=1", "policy.collect.steps_per_env=4", "run.env_steps=4", "policy.learn.epochs=1"]
    result = treadle.train(preset, *short, "eval.episodes=1", "eval.max_episode_steps=2", progress=False)
    assert (result.updates, treadle.load(result.run_dir).observation_space.shape) == (1, shape)
