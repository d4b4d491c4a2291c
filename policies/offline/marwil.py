"""Behaviour cloning, and MARWIL (Wang 2018), which clones an action the more, the better it did."""

import torch
from torch import Tensor

from engine.data.columns import Columns
from policies.core.builder import build_policy
from policies.core.built import BuiltPolicy
from policies.core.hooks import Loss
from policies.losses.policy_gradient import reinforce, squared_error
from policies.offline.settings import BCSettings, MARWILSettings
from policies.on_policy.actor_critic import actor_critic_model, check_model
from policies.on_policy.prediction import predict_rows


def bc_loss(policy: BuiltPolicy[BCSettings], batch: Columns) -> Loss:
    distribution = policy.distribution(batch.obs)
    return Loss(-distribution.log_prob(batch.action).mean(), {"entropy": distribution.entropy().mean()})


def add_imitation_weights(policy: BuiltPolicy[MARWILSettings], batch: Columns) -> dict[str, Tensor]:
    """The batch's reward, discount and next_obs span the rest of the episode, so only a time limit bootstraps."""
    coefs = policy.coefs
    returns = batch.reward + batch.discount * policy.model.value(batch.next_obs)
    advantage = returns - policy.model.value(batch.obs)
    before, now = coefs.advantage_square, advantage.square().mean()
    coefs.advantage_square = torch.where(before > 0, before + coefs.advantage_square_rate * (now - before), now)
    exponent = coefs.beta * advantage / (coefs.advantage_square.sqrt() + 1e-8)
    return {"returns": returns, "imitation_weight": torch.minimum(exponent.exp(), coefs.weight_cap)}


def marwil_loss(policy: BuiltPolicy[MARWILSettings], batch: Columns) -> Loss:
    current = predict_rows(policy, batch)
    policy_loss = reinforce(current.distribution.log_prob(batch.action), batch.imitation_weight).mean()
    value_loss = squared_error(current.value, batch.returns).mean()
    stats = {"policy_loss": policy_loss, "value_loss": value_loss, "imitation_weight": batch.imitation_weight.mean()}
    return Loss(policy_loss + policy.coefs.value_weight * value_loss, stats)


BCPolicy = build_policy("BCPolicy", settings=BCSettings, loss_fn=bc_loss, compile=True)
MARWILPolicy = build_policy(
    "MARWILPolicy",
    settings=MARWILSettings,
    make_model=actor_critic_model,
    before_loss_init=check_model,
    prepare_batch_fn=add_imitation_weights,
    loss_fn=marwil_loss,
    compile=True,
)
