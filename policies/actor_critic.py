"""The hooks and loss terms that the actor-critic algorithms share."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from engine.data.columns import Columns
from engine.errors import ConfigError
from policies.coefficients import adapt_kl_weight
from policies.defaults import draw_action, sample_action
from policies.hooks import Loss
from policies.losses.policy_gradient import squared_error
from policies.networks.distributions import ActionDistribution
from policies.networks.shared_trunk import make_actor_critic
from policies.prediction import Prediction


def actor_critic_model(policy: Any) -> nn.Module:
    return make_actor_critic(policy.observation_space, policy.action_space, policy.cfg.model)


def check_model(policy: Any) -> None:
    recurrent = ["encode(obs)", "remember(encoded, state)", "value(features)"]
    for method in recurrent if policy.recurrent else ["value(obs)"]:
        if not hasattr(policy.model, method.partition("(")[0]):
            kind = "recurrent model" if policy.recurrent else "model"
            raise ConfigError(f"{type(policy).__name__}'s {kind} needs a method {method}. Add it.")


def tune_for_model(policy: Any) -> None:
    if policy.recurrent:
        policy.tuning.stay_eager("its model is recurrent, and how far that is unrolled differs from batch to batch")
    if any(isinstance(module, nn.Conv2d) for module in policy.model.modules()):
        policy.tuning.lean = False  # NumPy has no convolution as fast as torch's


def sample_with_memory(policy: Any, step: Columns) -> dict[str, Any]:
    if not policy.recurrent:
        return sample_action(policy, step)
    features, state = policy.model.remember(policy.model.encode(step.obs), step.state)
    distribution = policy.distribution_class(policy.model(features), policy.action_space)
    return {**draw_action(distribution, step), "state": state}


def record_behaviour(policy: Any, step: Columns, sampled: Columns) -> dict[str, Tensor]:
    return {"behaviour": sampled.distribution.inputs}


def behaviour_of(policy: Any, batch: Columns) -> ActionDistribution:
    """The distribution that each row's action was drawn from."""
    return policy.distribution_class(batch.behaviour, policy.action_space)


def actor_critic_loss(policy: Any, current: Prediction, policy_losses: Tensor, value_target: Tensor) -> Loss:
    """The mean of the policy's loss for each row, with the critic's loss and the entropy bonus."""
    policy_loss = policy_losses.mean()
    value_loss = squared_error(current.value, value_target).mean()
    entropy = current.distribution.entropy().mean()
    loss = policy_loss + policy.coefs.value_weight * value_loss - policy.coefs.entropy_weight * entropy
    return Loss(loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy})


def with_kl_penalty(policy: Any, loss: Loss, divergences: Tensor) -> Loss:
    """Report the mean of the rows' KL divergences, and penalise it if `learn.kl_weight` is set."""
    kl = divergences.mean()
    if policy.cfg.learn.kl_weight is None:
        return Loss(loss.value, {**loss.stats, "kl": kl})
    weight = policy.coefs.kl_weight
    return Loss(loss.value + weight * kl, {**loss.stats, "kl": kl, "kl_weight": weight})


def adapt_kl(policy: Any, stats: Mapping[str, float]) -> None:
    if policy.cfg.learn.kl_target is not None:
        adapt_kl_weight(policy.coefs.kl_weight, stats["kl"], policy.cfg.learn.kl_target)
