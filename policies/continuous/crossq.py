"""CrossQ (Bhatt 2024): SAC with no target network, which batch renormalisation keeps stable."""

from collections.abc import Sequence
from functools import partial, reduce

import torch
from torch import Tensor, nn

from engine import Columns, map_columns
from policies import (
    MLP,
    ActorAndCritics,
    BatchRenorm,
    BuiltPolicy,
    CrossQSettings,
    LearnedCoefficient,
    Loss,
    SACPolicy,
    SquashedGaussian,
    bellman_loss,
    evaluating,
    refuse_unused,
    scale_actions,
    soft_phases,
)

CrossQ = BuiltPolicy[CrossQSettings]
TEMPERATURE = LearnedCoefficient("temperature")


class RenormalizedMLP(MLP):
    """Batch renormalisation comes before every dense layer, the first too."""

    def __init__(self, sizes: Sequence[int], settings: CrossQSettings.Model) -> None:
        super().__init__(sizes, settings.activation)
        momentum, warmup = settings.renorm_momentum, settings.renorm_warmup
        self.norms = nn.ModuleList(BatchRenorm(size, momentum, warmup) for size in sizes[:-1])

    def forward(self, features: Tensor) -> Tensor:
        for norm, layer, activate in zip(self.norms, self.layers, self.activations, strict=False):
            features = activate(layer(norm(features)))
        return self.layers[-1](self.norms[-1](features))


def make_model(policy: CrossQ) -> tuple[nn.Module, type[SquashedGaussian]]:
    cfg, space = policy.cfg, policy.action_space
    body = partial(RenormalizedMLP, settings=cfg.model) if cfg.model.norm == "batch" else None
    if body is None:
        refuse_unused(policy, cfg.head_keys, "has no batch renormalisation (policy.model.norm)")
    else:
        refuse_unused(policy, ["model.init"], "starts its renormalised layers as torch does")
    outputs = SquashedGaussian.input_size(space)
    model = ActorAndCritics(
        policy.input_space, space, cfg.model, outputs, cfg.critic_count, actor_body=body, critic_body=body
    )
    return model, SquashedGaussian


def critic_loss(policy: CrossQ, batch: Columns) -> Loss:
    """Each critic sees both steps in one batch, so that the same statistics normalise its value and its target."""
    with torch.no_grad(), evaluating(policy.model.modules()):  # the next action is one that it would take while acting
        next_action, log_prob = policy.distribution(batch.next_obs).sample_with_log_prob(batch.next_normal)
    obs = map_columns(lambda now, then: torch.cat([now, then]), batch.obs, batch.next_obs)
    action = torch.cat([policy.action_scale.to_unit(batch.action), next_action])
    values, next_values = zip(*(critic(obs, action).chunk(2) for critic in policy.model.critics), strict=True)
    next_value = reduce(torch.minimum, next_values)
    if policy.cfg.backup_entropy:
        next_value = next_value - TEMPERATURE.value(policy) * log_prob
    return bellman_loss(batch, values, next_value)  # which stops the target's gradient


CrossQPolicy = SACPolicy.with_updates(
    "CrossQPolicy",
    settings=CrossQSettings,
    validate_spaces=scale_actions,
    make_model=make_model,
    optimizer_fn=lambda policy: soft_phases(policy, critic_loss, actor_period=policy.cfg.learn.actor_period),
    after_init=None,  # which is where SAC adds its target network
    compile=True,
)
