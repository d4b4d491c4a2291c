"""Random networks and losses: their compiled gradients and updates, held against eager torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.compiler.native.building import missing_compiler
from tests.policies.execution.test_checks import trained

pytestmark = pytest.mark.skipif(missing_compiler() is not None, reason="needs a C++ compiler")


class Residual(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)

    def forward(self, x):
        return x + super().forward(x).sigmoid() * x.flip(1)


class Along(nn.Conv1d):
    def __init__(self, width):
        super().__init__(1, 2, 3, padding=1)

    def forward(self, x):
        return super().forward(x[:, None]).amax(1)


ACTIVATIONS = [nn.Tanh, nn.ReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.LeakyReLU, nn.Sigmoid, nn.Dropout]
WITH_WEIGHTS = [nn.LayerNorm, nn.BatchNorm1d, Residual, Along, nn.PReLU]
# Each takes [rows, 4] values, the batch and the network's outputs to new [rows, 4] values.
STEPS = [
    lambda x, b, out: x.log_softmax(1),
    lambda x, b, out: x.softmax(0) * 16,
    lambda x, b, out: x * out - b.obs,
    lambda x, b, out: x / (1 + out.square()),
    lambda x, b, out: torch.where(b.obs > 0, x, out.detach()),
    lambda x, b, out: x.clamp(-0.5, 0.7) + out.abs(),
    lambda x, b, out: (x - x.mean(0)) / (x.std(0) + 0.5),
    lambda x, b, out: x.cumsum(1).roll(1, 0),
    lambda x, b, out: x @ (out.t() @ b.obs) / 16,
    lambda x, b, out: torch.cat([x[:, 2:], out[:, :2]], 1).minimum(x + 0.1),
    lambda x, b, out: x + x.gather(1, b.action[:, None]),
    lambda x, b, out: x.sort(1).values + x.logsumexp(1, True),
    lambda x, b, out: x.tanh() * F.one_hot(b.action, 4) + out,
    lambda x, b, out: x.double().sin().float() + torch.randn_like(x),
    lambda x, b, out: x.t().reshape(16, 4).clone().mul_(b.reward[:, None]),
]
LOSSES = [
    lambda x, b: F.mse_loss(x, b.obs),
    lambda x, b: F.cross_entropy(x, b.action),
    lambda x, b: F.smooth_l1_loss(x.sum(1), b.reward),
    lambda x, b: F.binary_cross_entropy_with_logits(x, (b.obs > 0).float()),
    lambda x, b: -(torch.distributions.Categorical(logits=x).log_prob(b.action) * b.reward).mean(),
    lambda x, b: -torch.distributions.Normal(x, F.softplus(x) + 0.5).log_prob(b.obs).mean(),
    lambda x, b: (x.norm(dim=1) - F.cosine_similarity(x, b.obs)).mean(),
]


def random_hooks(seed):
    rng = np.random.default_rng(seed)

    def some(choices, most):
        return [choices[index] for index in rng.integers(len(choices), size=rng.integers(1, most + 1))]

    def make_model(policy):
        layers, before = [], 4
        for width in some([3, 8, 17, 40], 3):
            layers += [nn.Linear(before, width), some(ACTIVATIONS, 1)[0](), some(WITH_WEIGHTS, 1)[0](width)]
            before = width
        return nn.Sequential(*layers, nn.Linear(before, 4))

    steps, losses = some(STEPS, 4), some(LOSSES, 2)

    def loss_fn(policy, batch):
        x = outputs = policy.model(batch.obs)
        for step in steps:
            x = step(x, batch, outputs)
        return sum(loss(x, batch) for loss in losses)

    def each_gradient(policy, gradients):
        return {
            f"{index}": (each * each.new_ones(each.shape).cumsum(-1).cos()).sum()
            for index, each in enumerate(gradients)
        }

    return {"make_model": make_model, "loss_fn": loss_fn, "grad_stats_fn": each_gradient}


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.learning) for n in range(4, 60))])
def test_gradients_and_updates_are_eagers(seed):
    """Under `run.compile=true` a false alarm of the built-in checks would fail this too."""
    (eager, wanted), (policy, got) = (trained(lambda: random_hooks(seed), mode, updates=4) for mode in (False, True))
    assert policy.compile_plan.compiles
    torch.testing.assert_close(got, wanted, rtol=2e-3, atol=2e-4)
    moments = [each.state_dict()["updater"]["optimizers"]["model"]["means"] for each in (policy, eager)]
    torch.testing.assert_close(*moments, rtol=2e-3, atol=2e-5)
    torch.testing.assert_close(policy.get_weights(), eager.get_weights(), rtol=0, atol=2e-4)
