"""PQN on hand-worked numbers."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from engine import ConfigError
from policies import DQNPolicy, PQNPolicy
from tests.helpers import episode, joined, listed
from tests.policies.batches import THREE, VECTOR
from tests.policies.test_algorithms import ONE_INPUT, TWO, linear, set_line


def acted_on(policy, rows):
    return policy.postprocess_trajectory(rows | policy.compute_actions(rows["obs"])[2])


@pytest.mark.parametrize(("end", "last"), [(None, 7), ("truncated", 7), ("terminated", 2)])
@pytest.mark.parametrize("q_lambda", [0, 0.25, 1])
def test_the_lambda_return_at_each_kind_of_end(q_lambda, end, last):
    policy = linear(PQNPolicy, q_lambda=q_lambda)
    set_line(policy.model.body, [-1, 2], weight=4)  # max Q is 2, 6 and 10, and never that of the action taken
    rows = joined(episode([1, 2], end), *[episode([500], start=30)] * bool(end))
    assert listed(acted_on(policy, rows), "returns")[:2] == [1 + 0.5 * (q_lambda * last + (1 - q_lambda) * 6), last]


def test_it_bootstraps_within_the_mask():
    policy = PQNPolicy(spaces.Dict(action_mask=spaces.MultiBinary(2)), TWO, {"model": {"hidden_sizes": []}})
    set_line(policy.model.body, [4, 100])
    first_only = {"action_mask": np.int8([[1, 0], [1, 0]])}
    batch = acted_on(policy, episode([0, 0]) | {"obs": first_only, "next_obs": first_only})
    assert listed(batch, "returns") == pytest.approx([0.5 * (0.65 * 2 + 0.35 * 4), 2])


def test_the_loss_is_the_squared_error_to_returns_that_stay_fixed():
    policy = linear(PQNPolicy)
    set_line(policy.model.body, [1, 2])
    gradients, stats = policy.compute_gradients(episode([0, 0], action=np.array([0, 1]), returns=np.float32([2, -1])))
    assert stats["loss"] == (1 + 9) / 2
    assert gradients["model"][1].tolist() == [-1, 3]
    assert (policy.targets, policy.optimizers["model"].name) == ([], "radam")


def count(policy, kind):
    return sum(isinstance(each, kind) for each in policy.model.modules())


@pytest.mark.parametrize(("encoder", "norms"), [("a3c", 4), ("nature", 4), ("minatar", 2), ("impala", 14)])
def test_a_layer_norm_comes_before_each_activation_of_its_encoder(encoder, norms):
    image, model = spaces.Box(0, 255, (2, 36, 36), np.uint8), {"encoder": encoder}
    policy = PQNPolicy(image, THREE, {"model": model})
    policy.model(torch.randint(255, (2, 2, 36, 36))).square().sum().backward()
    assert count(policy, nn.LayerNorm) == norms
    assert all(each.grad.any() for each in policy.model.parameters())
    assert count(PQNPolicy(image, THREE, {"model": {**model, "norm": "none"}}), nn.LayerNorm) == 0
    assert count(DQNPolicy(image, THREE, {"model": {**model, "norm": "layer", "hidden_sizes": [4]}}), nn.LayerNorm) == 1


def test_what_cannot_work_is_refused():
    with pytest.raises(ConfigError, match="PQNPolicy needs a Discrete"):
        PQNPolicy(ONE_INPUT, VECTOR)
    with pytest.raises(ConfigError, match="norm=batch cannot work"):
        PQNPolicy(VECTOR, THREE, {"model": {"norm": "batch"}})
