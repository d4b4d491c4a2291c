"""The networks that `policy.model` describes."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from engine import ConfigError, task
from engine.data.batch import to_tensors
from policies import A2CPolicy, A3CPolicy, DQNPolicy, predict_rows
from policies.networks.images import A3CEncoder, NatureEncoder, Planes
from policies.networks.recurrent import GRU, LSTM
from tests.policies.batches import THREE, VECTOR, random_batch
from tests.policies.recipes import ALGORITHMS, Strict, actions_for, brief, briefly_trained


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def model(space, **settings):
    return A3CPolicy(space, THREE, {"model": settings}).model


@pytest.mark.parametrize("shape", [(42, 42), (1, 42, 42), (42, 42, 3)])
def test_the_a3c_model(shape):
    network = model(pixels(*shape), memory="lstm")
    assert network.trunk(torch.zeros(2, *shape, dtype=torch.uint8)).shape == (2, 288)
    assert network.memory.from_input.weight.shape == (4 * 256, 288)
    actor, critic = network.heads.actor, network.heads.critic
    assert actor.weight.norm(dim=1).tolist() == pytest.approx([0.01] * 3)
    assert critic.weight.norm(dim=1).tolist() == pytest.approx([1])
    assert (critic.in_features, actor.bias.any(), critic.bias.any()) == (256, False, False)


def test_either_channel_order_gives_the_same_features_from_pixels_scaled_to_one():
    first, last, floats = map(A3CEncoder, [pixels(3, 20, 33), pixels(20, 33, 3), spaces.Box(0, 1, (3, 20, 33))])
    for encoder in (last, floats):
        encoder.load_state_dict(first.state_dict())
    images = torch.randint(256, (2, 3, 20, 33), dtype=torch.uint8)
    assert first(images).shape == (2, first.size)
    torch.testing.assert_close(first(images), last(images.permute(0, 2, 3, 1)))
    torch.testing.assert_close(first(images), floats(images / 255))


@pytest.mark.parametrize(
    ("space", "encoder", "convolutions"),
    [
        (pixels(12, 12, 1), "auto", 4),
        (pixels(12, 12, 1), "flat", 0),
        (pixels(4, 128), "auto", 0),
        (spaces.Box(0, 1, (12, 12)), "auto", 0),
        (spaces.Box(0, 1, (12, 12)), "a3c", 4),
        (spaces.Dict(image=pixels(12, 12)), "auto", 4),
        (spaces.Tuple([VECTOR, pixels(12, 12), spaces.Dict(large=pixels(4, 84, 84))]), "auto", 4 + 3),
        (spaces.Dict(image=pixels(12, 12), action_mask=spaces.Box(0, 1, (1, 3))), "a3c", 4),
        (pixels(63, 200, 3), "auto", 4),
        (pixels(64, 64, 3), "auto", 3),
        (spaces.Box(0, 1, (36, 36)), "nature", 3),
    ],
)
def test_which_observations_get_convolutions(space, encoder, convolutions):
    assert sum(isinstance(layer, nn.Conv2d) for layer in model(space, encoder=encoder).modules()) == convolutions


def test_dense_layers_lie_between_the_encoder_and_the_memory():
    network = model(pixels(42, 42), hidden_sizes=[7], activation="relu", memory="lstm", memory_size=5)
    assert [tuple(layer.weight.shape) for layer in network.trunk.layers] == [(7, 288)]
    assert network.memory.from_input.weight.shape == (4 * 5, 7)
    assert network.trunk(torch.full((1, 42, 42), 255)).min() == 0


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (VECTOR, {"encoder": "a3c"}, "encoder: a3c needs images.*Box"),
        (pixels(35, 84), {"encoder": "nature"}, "nature needs images.*sides of 36 or more"),
        (VECTOR, {"memory_size": 64}, "memory_size has no effect unless"),
        (pixels(12, 12), {"activation": "relu"}, "activation is that of the dense layers"),
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(space, settings, message):
    with pytest.raises(ConfigError, match=message):
        model(space, **settings)


def test_convolutions_run_once_for_both_heads_and_act_through_torch_with_no_warning(said):
    with task.start({"run": {"env_steps": 10**6}}):
        policy = A2CPolicy(pixels(12, 12), THREE)
    batch, calls = to_tensors(random_batch(policy)), []
    policy.model.trunk.register_forward_hook(lambda *_: calls.append(1))
    predicted = predict_rows(policy, batch)
    assert (calls, any(said("acts through torch"))) == ([1], False)
    assert torch.equal(predicted.distribution.inputs, policy.model(batch.obs))
    assert torch.equal(predicted.value, policy.model.value(batch.obs))


def test_the_lstm_agrees_with_torchs():
    ours, theirs = LSTM(3, 5), nn.LSTMCell(3, 5)
    theirs.weight_ih, theirs.bias_ih, theirs.weight_hh = *ours.from_input.parameters(), ours.from_hidden.weight
    nn.init.zeros_(theirs.bias_hh)
    features, (hidden, cell) = torch.randn(4, 3), torch.randn(2, 4, 5)
    output, state = ours(ours.from_input(features), {"hidden": hidden, "cell": cell})
    torch.testing.assert_close((output, state["cell"]), theirs(features, (hidden, cell)))
    assert output is state["hidden"]


def test_the_gru_agrees_with_torchs():
    ours, theirs = GRU(3, 5), nn.GRUCell(3, 5)
    ours.from_input.weight, ours.from_input.bias = theirs.weight_ih, theirs.bias_ih
    ours.from_hidden.weight, ours.from_hidden.bias = theirs.weight_hh, theirs.bias_hh
    features, hidden = torch.randn(4, 3), torch.randn(4, 5)
    output, state = ours(ours.from_input(features), {"hidden": hidden})
    torch.testing.assert_close(output, theirs(features, hidden))
    assert output is state["hidden"]


def test_the_nature_network():
    network = DQNPolicy(pixels(4, 84, 84), THREE, {"dueling": False}).model
    shapes = [tuple(weight.shape) for name, weight in network.named_parameters() if name.endswith("weight")]
    assert shapes == [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (512, 3136), (3, 512)]
    features = NatureEncoder(pixels(36, 50, 3))(torch.randint(256, (2, 36, 50, 3), dtype=torch.uint8))
    assert (features.shape, features.min(), features.max() > 0) == ((2, 512), 0, True)


def test_stacked_frames_in_any_layout_give_the_same_planes():
    frames = torch.randint(256, (5, 2, 3, 8, 9), dtype=torch.uint8)
    planes = frames.flatten(1, 2)
    for stacked in (frames, frames.permute(0, 1, 3, 4, 2), planes, planes.permute(0, 2, 3, 1)):
        assert torch.equal(Planes(pixels(*stacked.shape[1:]))(stacked), planes / 255)


@pytest.mark.parametrize("preset", ALGORITHMS)
def test_every_algorithm_trains_the_convolutions_of_frames_inside_a_dict(preset):
    env = partial(Strict, spaces.Dict(frames=pixels(2, 8, 8, 3), speed=VECTOR), actions_for(preset))
    before, after = (briefly_trained(brief(preset), env, iterations)[0].get_weights() for iterations in (0, 1))
    firsts = [name for name, weight in before.items() if weight.shape == (32, 6, 3, 3)]
    assert {torch.equal(before[name], after[name]) for name in firsts} == {False}
