"""What dense layers are made of: activations, normalisation and first weights."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from policies.networks.settings import Init, Norm

Function = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Function] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": F.elu,
    "gelu": F.gelu,
    "silu": F.silu,
    "leaky_relu": F.leaky_relu,
    "mish": F.mish,
}
# The gains of orthogonal weights (Andrychowicz 2021). A small one starts a policy out all but uniform.
HIDDEN_GAIN, ACTOR_GAIN, CRITIC_GAIN = math.sqrt(2), 0.01, 1.0
_MOST_STRETCH, _MOST_SHIFT = 3, 5  # batch renormalisation's limits on r and d


class BatchNorm(nn.BatchNorm1d):
    """One row has no variance, so it is scaled by the running statistics, even in training."""

    def forward(self, features: Tensor) -> Tensor:
        if self.training and features.shape[0] == 1:
            return F.batch_norm(features, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(features)


class BatchRenorm(nn.BatchNorm1d):
    """Batch renormalisation of [B, size] (Ioffe 2017). For the first `warmup` batches it is plain batch normalisation.

    After them a training pass gives what the running statistics would, within limits, but the gradient still flows
    through the batch's own mean and variance.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def __init__(self, size: int, momentum: float = 0.01, warmup: int = 100_000) -> None:
        super().__init__(size, eps=1e-3, momentum=momentum)
        self.warmup = warmup

    def forward(self, features: Tensor) -> Tensor:
        running_scale = (self.running_var + self.eps).rsqrt()
        if not self.training or features.shape[0] == 1:
            return (features - self.running_mean) * (running_scale * self.weight) + self.bias
        mean = features.mean(0)
        variance = (features - mean).square().mean(0)
        scale = (variance + self.eps).rsqrt()
        with torch.no_grad():
            warm = self.num_batches_tracked >= self.warmup
            stretch = torch.where(warm, (running_scale / scale).clamp(1 / _MOST_STRETCH, _MOST_STRETCH), 1)
            shift = torch.where(warm, ((mean - self.running_mean) * running_scale).clamp(-_MOST_SHIFT, _MOST_SHIFT), 0)
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance, self.momentum)
            self.num_batches_tracked.add_(1)
        return (features - mean) * (scale * stretch * self.weight) + (shift * self.weight + self.bias)


class NormalizedActivation(nn.Module):
    def __init__(self, norm: nn.Module, activation: Function) -> None:
        super().__init__()
        self.norm, self.activation = norm, activation

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.norm(features))


def activations_for(sizes: Sequence[int], activation: str, norm: Norm, dropout: float = 0.0) -> Iterable[Function]:
    """What follows each hidden layer of these sizes: any dropout, any norm, and then the activation."""
    function = ACTIVATIONS[activation]
    if norm == "none" and not dropout:
        return [function] * len(sizes)
    kind = {"none": nn.Identity, "layer": nn.LayerNorm, "batch": BatchNorm}[norm]
    norms = (nn.Sequential(nn.Dropout(dropout), kind(size)) if dropout else kind(size) for size in sizes)
    return nn.ModuleList(NormalizedActivation(each, function) for each in norms)


def make_orthogonal(layers: Sequence[nn.Module], last_gain: float = HIDDEN_GAIN) -> None:
    """Orthogonal weights, and biases of zero."""
    for layer in layers:
        nn.init.orthogonal_(layer.get_parameter("weight"), last_gain if layer is layers[-1] else HIDDEN_GAIN)
        nn.init.zeros_(layer.get_parameter("bias"))


@torch.no_grad()
def make_head(inputs: int, outputs: int, gain: float, init: Init) -> nn.Linear:
    """One layer on a shared trunk. By default each output's weights are Gaussian, scaled to the norm `gain`."""
    head = nn.Linear(inputs, outputs)
    if init == "orthogonal":
        make_orthogonal([head], gain)
    elif init == "auto":
        head.weight.normal_()
        head.weight.mul_(gain / head.weight.norm(dim=1, keepdim=True))
        head.bias.zero_()
    return head


def batch_norms(network: nn.Module) -> list[nn.Module]:
    return [layer for layer in network.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]


@contextmanager
def evaluating(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, each of these is in evaluation mode."""
    training = [layer for layer in layers if layer.training]
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True
