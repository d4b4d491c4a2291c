"""SimBa (Lee 2025): SAC on normalised observations, with residual networks that gain from being large."""

from collections.abc import Sequence
from functools import partial

import torch
from gymnasium import Space
from torch import Tensor, nn

from policies import (
    MLP,
    ActorAndCritics,
    BuiltPolicy,
    SACPolicy,
    SimBaSettings,
    SquashedGaussian,
    reads_settings,
    scale_actions,
)


class ResidualMLP(nn.Module):
    """A dense layer, a block x + MLP(LayerNorm(x)) for each hidden size, a last LayerNorm, and a dense layer."""

    def __init__(self, sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        inputs, width, outputs = sizes[0], sizes[1], sizes[-1]
        self.first = MLP([inputs, width], output_gain=1)
        self.blocks = nn.ModuleList(self.block(width, activation) for _ in sizes[1:-1])
        self.last = nn.Sequential(nn.LayerNorm(width), MLP([width, outputs], output_gain=1))

    @staticmethod
    def block(width: int, activation: str) -> nn.Module:
        layers = MLP([width, 4 * width, width], activation)
        for layer in layers.layers:
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
            nn.init.zeros_(layer.get_parameter("bias"))
        return nn.Sequential(nn.LayerNorm(width), layers)

    def forward(self, features: Tensor) -> Tensor:
        features = self.first(features)
        for block in self.blocks:
            features = features + block(features)
        return self.last(features)


class SoftlyBounded(SquashedGaussian):
    """A tanh keeps the log deviations within -10 and 2."""

    def __init__(self, inputs: Tensor, space: Space) -> None:
        mean, log_std = inputs.chunk(2, dim=1)
        super().__init__(torch.cat([mean, 6 * log_std.tanh() - 4], dim=1), space)


@reads_settings("model.encoder", "model.hidden_sizes", "model.critic_hidden_sizes", "model.activation")
def make_model(policy: BuiltPolicy[SimBaSettings]) -> tuple[nn.Module, type[SoftlyBounded]]:
    cfg, space, body = policy.cfg, policy.action_space, partial(ResidualMLP, activation=policy.cfg.model.activation)
    outputs = SoftlyBounded.input_size(space)
    model = ActorAndCritics(
        policy.input_space, space, cfg.model, outputs, cfg.critic_count, actor_body=body, critic_body=body
    )
    return model, SoftlyBounded


SimBaPolicy = SACPolicy.with_updates(
    "SimBaPolicy", settings=SimBaSettings, validate_spaces=scale_actions, make_model=make_model, compile=True
)
