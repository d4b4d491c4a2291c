import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions

from engine import ConfigError
from engine.data.batch import to_tensors
from engine.envs.spaces import SpaceReader
from policies import PPOPolicy
from policies.networks.distributions import Categorical, EpsilonGreedy, Gaussian
from policies.networks.flattening import FlatEncoder


@pytest.mark.parametrize(
    ("space", "value", "expected"),
    [
        (spaces.Discrete(3, start=-1), 1, [0, 0, 1]),
        (spaces.MultiDiscrete([2, 3], start=[1, 10]), [2, 10], [0, 1, 1, 0, 0]),
        (spaces.MultiBinary(2), [1, 0], [1, 0]),
        (spaces.Box(0, 255, (1, 3), np.uint8), [[0, 51, 255]], [0, 0.2, 1]),
        (spaces.Box(0, 9, (), np.float64), 2.5, [2.5]),
        (spaces.Dict([("b", spaces.Box(0, 9)), ("a", spaces.Box(0, 9))]), {"b": [2], "a": [1]}, [1, 2]),
        (spaces.Tuple([spaces.Discrete(2), spaces.Dict(items=spaces.Box(0, 9))]), (0, {"items": [7]}), [1, 0, 7]),
    ],
)
def test_encoding(space, value, expected):
    encoder = FlatEncoder(space)
    assert encoder(to_tensors(SpaceReader(space).one(value)))[0].tolist() == pytest.approx(expected)
    assert encoder.size == len(expected)


def test_a_space_with_no_encoding_is_named():
    with pytest.raises(ConfigError, match="Text"):
        FlatEncoder(spaces.Dict(words=spaces.Text(5)))


def assert_same_figures(ours, other, theirs, their_other, action, their_action):
    torch.testing.assert_close(ours.log_prob(action), theirs.log_prob(their_action))
    torch.testing.assert_close(ours.entropy(), theirs.entropy())
    torch.testing.assert_close(ours.kl(other), distributions.kl_divergence(theirs, their_other))


def test_categorical_agrees_with_torch():
    inputs, index = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 1, 2, 1, 0])
    ours = [Categorical(logits, spaces.Discrete(3, start=-1)) for logits in inputs]
    assert_same_figures(*ours, *(distributions.Categorical(logits=logits) for logits in inputs), index - 1, index)


def test_gaussian_agrees_with_torch_and_sums_over_components():
    inputs = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
    ours = [Gaussian(each, spaces.Box(-1, 1, (2, 2))) for each in inputs]
    theirs = [distributions.Independent(distributions.Normal(each[:, :4], each[:, 4:].exp()), 1) for each in inputs]
    action = ours[1].mode()
    assert_same_figures(*ours, *theirs, action, action.flatten(1))


def samples(kind, inputs, space, **exploration):
    noise = torch.from_numpy(kind.noise(np.random.default_rng(0), 50_000, space))
    return kind(torch.tensor([inputs] * 50_000), space).sample(noise, **exploration)


def test_samples_follow_their_distributions():
    space = spaces.Discrete(3, start=5)
    drawn = samples(Categorical, np.log([0.2, 0.3, 0.5]).tolist(), space)
    assert drawn.bincount()[5:] / 50_000 == pytest.approx([0.2, 0.3, 0.5], abs=0.01)
    drawn = samples(EpsilonGreedy, [0.0, 2.0, 1.0], space, epsilon=torch.tensor(0.3))
    assert drawn.bincount()[5:] / 50_000 == pytest.approx([0.1, 0.8, 0.1], abs=0.01)
    drawn = samples(Gaussian, [3.0, float(np.log(2))], spaces.Box(-1, 1))
    assert (drawn.mean().item(), drawn.std().item()) == pytest.approx((3, 2), abs=0.03)


@pytest.mark.parametrize("memory", ["none", "lstm"])
def test_the_first_deviation_is_a_share_of_half_the_range(memory):
    seen, settings = spaces.Box(0, 1, (2,)), {"model": {"initial_std": 0.1, "memory": memory}}
    policy = PPOPolicy(seen, spaces.Box(2, 8, (1,)), settings)
    (log_std,) = (weight for name, weight in policy.model.named_parameters() if name.endswith("log_std"))
    assert log_std.exp().item() == pytest.approx(0.3)
    with pytest.raises(ConfigError, match=r"initial_std .* no continuous action"):
        PPOPolicy(seen, spaces.Discrete(2), settings)
