"""The plain policy gradient, REINFORCE (Williams 1992)."""

from collections.abc import Mapping
from typing import Any

from engine.data.columns import Columns
from engine.data.returns import discounted_returns, trace_continues
from policies.core.builder import build_policy
from policies.core.built import BuiltPolicy
from policies.core.hooks import Loss, across_episodes
from policies.losses.policy_gradient import reinforce
from policies.on_policy.settings import PGSettings


@across_episodes
def add_returns(
    policy: BuiltPolicy[PGSettings], batch: Columns, other_agent_batches: Mapping[str, Columns]
) -> dict[str, Any]:
    returns = discounted_returns(batch.reward, batch.discount, trace_continues(batch))
    return {"returns": returns, "advantage": returns - returns.mean() if policy.cfg.learn.mean_baseline else returns}


def pg_loss(policy: BuiltPolicy[PGSettings], batch: Columns) -> Loss:
    distribution = policy.distribution(batch.obs)
    policy_loss = reinforce(distribution.log_prob(batch.action), batch.advantage).mean()
    entropy = distribution.entropy().mean()
    return Loss(policy_loss - policy.coefs.entropy_weight * entropy, {"entropy": entropy})


PGPolicy = build_policy("PGPolicy", settings=PGSettings, postprocess_fn=add_returns, loss_fn=pg_loss, compile=True)
