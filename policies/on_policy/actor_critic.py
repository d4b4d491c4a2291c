"""The hooks and loss terms that the actor-critic algorithms share."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from engine.data.columns import Columns
from engine.envs.masks import MASK, has_mask
from engine.errors import ConfigError
from policies.core.built import BuiltPolicy, is_built_in
from policies.core.coefficients import adapt_kl_weight
from policies.core.defaults import draw_action, sample_action
from policies.core.hooks import Loss, reads_settings
from policies.core.unused import LAYER_KEYS, MEMORY_KEYS, refuse_unused
from policies.losses.policy_gradient import squared_error
from policies.networks.distributions import ActionDistribution
from policies.networks.outputs import ActionOutputs
from policies.networks.shared_trunk import make_actor_critic
from policies.on_policy.blocks import in_blocks, is_blocked
from policies.on_policy.prediction import Prediction

_LOG_PROB = "log-probability pass"
ACTOR_CRITIC_KEYS = (*LAYER_KEYS, *MEMORY_KEYS, "model.critic_hidden_sizes", "model.initial_std")


@reads_settings(*ACTOR_CRITIC_KEYS, "model.share_encoder")
def actor_critic_model(policy: BuiltPolicy, bonus: bool = False) -> nn.Module:
    return with_initial_std(policy, make_actor_critic(policy.input_space, policy.action_space, policy.cfg.model, bonus))


def with_initial_std(policy: BuiltPolicy, model: nn.Module) -> nn.Module:
    (outputs,) = (module for module in model.modules() if isinstance(module, ActionOutputs))
    if outputs.log_std is None:
        refuse_unused(policy, ["model.initial_std"], "has no continuous action here")
    else:
        outputs.log_std.data += math.log(getattr(policy.cfg.model, "initial_std", 1))
    return model


def check_model(policy: BuiltPolicy) -> None:
    for method in (
        ["encode(obs)", "remember(encoded, state)", "value(features)"] if policy.recurrent else ["value(obs)"]
    ):
        require_method(policy, method)


def require_method(policy: BuiltPolicy, method: str) -> None:
    if not hasattr(policy.model, method.partition("(")[0]):
        kind = "recurrent model" if policy.recurrent else "model"
        raise ConfigError(f"{type(policy).__name__}'s {kind} needs a method {method}. Add it.")


def sample_with_memory(policy: BuiltPolicy, step: Columns) -> dict[str, Any]:
    return _remembering(policy, step)[0] if policy.recurrent else sample_action(policy, step)


def sample_with_value(policy: BuiltPolicy, step: Columns) -> dict[str, Any]:
    """If the critic shares the actor's layers, its `value` comes for little more, and is given too."""
    model = policy.model
    if step.explore and policy.recurrent and hasattr(model, "value"):
        sampled, features = _remembering(policy, step)
        return {**sampled, "value": model.value(features)}
    if step.explore and not policy.recurrent and hasattr(model, "forward_with_value") and "model_noise" not in step:
        outputs, value = model.forward_with_value(step.obs)
        return {**draw_action(policy.distribution(step.obs, outputs), step), "value": value}
    return sample_with_memory(policy, step)


def _remembering(policy: BuiltPolicy, step: Columns) -> tuple[dict[str, Any], Tensor]:
    features, state = policy.model.remember(policy.model.encode(step.obs), step.state)
    return {**draw_action(policy.distribution(step.obs, policy.model(features)), step), "state": state}, features


def record_value(policy: BuiltPolicy, step: Columns, sampled: Columns) -> dict[str, Tensor]:
    """For `critic_values`. An episode may outlast an update, and then its values would be of no use."""
    return {"value": sampled.value} if "value" in sampled and policy.cfg.collect.episodes is None else {}


def record_behaviour_and_value(policy: BuiltPolicy, step: Columns, sampled: Columns) -> dict[str, Tensor]:
    return record_behaviour(policy, step, sampled) | record_value(policy, step, sampled)


def record_behaviour(policy: BuiltPolicy, step: Columns, sampled: Columns) -> dict[str, Tensor]:
    return {"behaviour": sampled.distribution.inputs}


def behaviour_of(policy: BuiltPolicy, batch: Columns) -> ActionDistribution:
    """The distribution that each row's action was drawn from."""
    return policy.distribution(batch.obs, batch.behaviour)


def behaviour_log_prob(policy: BuiltPolicy, batch: Columns) -> Tensor | np.ndarray:
    """For a postprocessor: each action's log-probability under that distribution."""
    if not (is_blocked(policy, _LOG_PROB) and is_built_in(policy, "distribution")):
        return _log_prob(policy, batch)["log_prob"]
    mask = Columns({MASK: batch.obs[MASK]} if has_mask(policy.observation_space) else {})  # all that it reads of obs
    rows = Columns(action=batch.action, behaviour=batch.behaviour, obs=mask)
    return in_blocks(policy, _LOG_PROB, _log_prob, rows).log_prob


def _log_prob(policy: BuiltPolicy, rows: Columns) -> dict[str, Tensor]:
    return {"log_prob": behaviour_of(policy, rows).log_prob(rows.action)}


def actor_critic_loss(policy: BuiltPolicy, current: Prediction, policy_losses: Tensor, value_target: Tensor) -> Loss:
    """The mean of the policy's loss for each row, with the critic's loss and the entropy bonus."""
    policy_loss, value_loss = policy_losses.mean(), squared_error(current.value, value_target).mean()
    return combined_loss(policy, policy_loss, value_loss, current.distribution.entropy().mean())


def combined_loss(policy: BuiltPolicy, policy_loss: Tensor, value_loss: Tensor, entropy: Tensor) -> Loss:
    loss = policy_loss + policy.coefs.value_weight * value_loss - policy.coefs.entropy_weight * entropy
    return Loss(loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy})


def with_kl_penalty(policy: BuiltPolicy, loss: Loss, divergences: Tensor) -> Loss:
    """Report the mean of the rows' KL divergences, and penalise it if `learn.kl_weight` is set."""
    kl = divergences.mean()
    if policy.cfg.learn.kl_weight is None:
        return Loss(loss.value, {**loss.stats, "kl": kl})
    weight = policy.coefs.kl_weight
    return Loss(loss.value + weight * kl, {**loss.stats, "kl": kl, "kl_weight": weight})


def adapt_kl(policy: BuiltPolicy, stats: Mapping[str, float]) -> None:
    if policy.cfg.learn.kl_target is not None:
        adapt_kl_weight(policy.coefs.kl_weight, stats["kl"], policy.cfg.learn.kl_target)
