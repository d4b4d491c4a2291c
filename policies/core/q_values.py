"""The usual `q_value_fn`: what a policy expects of the actions that it took, for the diagnostics."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from engine.data.columns import Columns
from policies.networks.distributions import EpsilonGreedy

if TYPE_CHECKING:
    from policies.core.built import BuiltPolicy


def step_inputs(policy: BuiltPolicy, batch: Columns) -> Tensor | Columns:
    """What the model's `forward` reads for rows in any order. A recurrent one takes one step from each `state_in`."""
    model = policy.model
    return model.remember(model.encode(batch.obs), batch.state_in)[0] if policy.recurrent else batch.obs


def outputs_q_values(policy: BuiltPolicy) -> bool:
    return issubclass(policy.distribution_class, EpsilonGreedy)


def q_of_actions(policy: BuiltPolicy, batch: Columns) -> Tensor | None:
    """From the model's outputs if they are Q-values, or else from the first of its `critics`, over any quantiles."""
    if outputs_q_values(policy):
        return EpsilonGreedy(policy.model(step_inputs(policy, batch)), policy.action_space).value(batch.action)
    if not (critics := getattr(policy.model, "critics", None)):
        return None
    if not hasattr(policy, "action_scale"):
        return EpsilonGreedy(critics[0](batch.obs), policy.action_space).value(batch.action)
    return critics[0](batch.obs, policy.action_scale.to_unit(batch.action)).reshape(len(batch.action), -1).mean(1)
