"""The hooks that a policy has until it is given others, and small ones that several algorithms share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from engine.compiler.foreach import foreach
from engine.data.columns import Columns
from engine.errors import ConfigError
from policies.core.hooks import Hooks, Phase, reads_settings
from policies.core.q_values import q_of_actions
from policies.core.unused import LAYER_KEYS
from policies.networks.distributions import ActionDistribution
from policies.networks.encoders import encoder_and_sizes
from policies.networks.joint import factors_of
from policies.networks.models import PolicyNetwork

if TYPE_CHECKING:
    from policies.core.built import BuiltPolicy

_EXACT_IN_FLOAT32 = 2**24


def any_array_actions(policy: BuiltPolicy) -> None:
    space = policy.action_space
    for factor in factors_of(space):
        if not factor.components:
            raise ConfigError(f"{type(policy).__name__} cannot act in {space}: {factor.space} is empty. Take it out.")
        if space.shape is None and factor.is_choice and abs(factor.space.start) + factor.space.n > _EXACT_IN_FLOAT32:
            raise ConfigError(
                f"{type(policy).__name__} holds a Dict or Tuple action as float32, which cannot tell apart the values "
                f"of {factor.space}. Give that a start nearer 0."
            )


@reads_settings(*LAYER_KEYS)
def policy_network(policy: BuiltPolicy) -> nn.Module:
    encoder, sizes = encoder_and_sizes(policy.input_space, policy.cfg.model, policy.action_space)
    return PolicyNetwork(encoder, sizes, policy.action_space, policy.cfg.model)


def one_phase(policy: BuiltPolicy) -> list[Phase]:
    loss_fn = policy.hooks.loss_fn
    return [] if loss_fn is None else [Phase("model", loss_fn, policy.model.parameters())]


def add_target(policy: BuiltPolicy) -> None:
    policy.add_target()


def sample_action(policy: BuiltPolicy, step: Columns) -> dict[str, Any]:
    """The usual `action_sampler_fn`: the `distribution`, and as `action` a sample while exploring, or else the mode."""
    outputs = policy.model(step.obs, step.model_noise) if "model_noise" in step else None
    return draw_action(policy.distribution(step.obs, outputs), step)


def draw_action(distribution: ActionDistribution, step: Columns) -> dict[str, Any]:
    action = distribution.sample(step.noise, **step.exploration) if step.explore else distribution.mode()
    return {"action": action, "distribution": distribution}


def global_norm(gradients: Sequence[Tensor | None]) -> Tensor:
    return torch.nn.utils.get_total_norm([gradient for gradient in gradients if gradient is not None])


def gradient_norm(policy: BuiltPolicy, gradients: Sequence[Tensor | None]) -> dict[str, Tensor]:
    return {"grad_norm": global_norm(gradients)}


def clip_gradients(policy: BuiltPolicy, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    if policy.cfg.learn.grad_clip is None:
        return gradients
    scale = (policy.coefs.grad_clip / (global_norm(gradients) + 1e-6)).clamp(max=1)
    scaled = iter(foreach("mul", [gradient for gradient in gradients if gradient is not None], scale))
    return [None if gradient is None else next(scaled) for gradient in gradients]


HOOKS = Hooks(
    validate_spaces=any_array_actions,
    make_model=policy_network,
    optimizer_fn=one_phase,
    action_sampler_fn=sample_action,
    grad_stats_fn=gradient_norm,
    gradients_fn=clip_gradients,
    q_value_fn=q_of_actions,
)
