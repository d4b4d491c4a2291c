"""IMPALA (Espeholt 2018): an actor-critic that corrects, with V-trace, for actors whose weights are out of date."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from engine.data.columns import Columns
from engine.data.returns import trace_ends
from policies.core.builder import build_policy
from policies.core.built import BuiltPolicy
from policies.core.hooks import Loss, across_episodes
from policies.losses.policy_gradient import reinforce
from policies.losses.vtrace import vtrace
from policies.on_policy.actor_critic import (
    actor_critic_loss,
    actor_critic_model,
    behaviour_log_prob,
    check_model,
    record_behaviour,
    sample_with_memory,
)
from policies.on_policy.prediction import Prediction, next_values_in_order, predict_rows
from policies.on_policy.settings import IMPALASettings


@across_episodes
def add_behaviour_log_prob(
    policy: BuiltPolicy[IMPALASettings], batch: Columns, other_agent_batches: Mapping[str, Columns]
) -> dict[str, Tensor | np.ndarray]:
    return {"log_prob": behaviour_log_prob(policy, batch)}


def corrected_returns(
    policy: BuiltPolicy[IMPALASettings], batch: Columns, critic: Prediction, log_prob: Tensor
) -> tuple[Tensor, Tensor]:
    """Advantages and value targets for the policy that gives the batch's actions this `log_prob`."""
    ratio = (log_prob - batch.log_prob).exp()
    next_value, settings = next_values_in_order(policy, batch, critic), dict(policy.cfg.vtrace)
    return vtrace(batch.reward, batch.discount, ~trace_ends(batch), critic.value, next_value, ratio, **settings)


def impala_loss(policy: BuiltPolicy[IMPALASettings], batch: Columns) -> Loss:
    current = predict_rows(policy, batch)
    log_prob = current.distribution.log_prob(batch.action)
    advantage, value_target = corrected_returns(policy, batch, current, log_prob)
    return actor_critic_loss(policy, current, reinforce(log_prob, advantage), value_target)


IMPALAPolicy = build_policy(
    "IMPALAPolicy",
    settings=IMPALASettings,
    tolerates_lag=True,
    needs_order=True,
    make_model=actor_critic_model,
    before_loss_init=check_model,
    action_sampler_fn=sample_with_memory,
    extra_action_out_fn=record_behaviour,
    postprocess_fn=add_behaviour_log_prob,
    loss_fn=impala_loss,
    compile=True,
)
