"""Parallelised Q-network (Gallici 2025): Q-learning on fresh rollouts, with no replay and no target network.

Layer normalisation keeps the bootstrapping stable, and λ-returns carry a reward back many steps at once.
"""

from collections.abc import Mapping
from typing import cast

import numpy as np
from torch import Tensor

from engine import Columns, gae, select, trace_continues
from policies import BuiltPolicy, EpsilonGreedy, Loss, PQNSettings, SimpleQPolicy, across_episodes

PQN = BuiltPolicy[PQNSettings]


def q_values(policy: PQN, obs: Tensor | Columns) -> EpsilonGreedy:
    return cast(EpsilonGreedy, policy.distribution(obs))


def record_max_q(policy: PQN, step: Columns, sampled: Columns) -> dict[str, Tensor]:
    return {"max_q": sampled.distribution.best_value()}


@across_episodes
def add_lambda_returns(policy: PQN, batch: Columns, other_agents: Mapping[str, Columns]) -> dict[str, np.ndarray]:
    """G = r + gamma (λ G' + (1 - λ) max Q(s')), which is GAE's value target where max Q is the value."""
    continues = trace_continues(batch)
    ends = np.flatnonzero(~continues)
    next_max_q = batch.max_q.roll(-1)
    next_max_q[ends] = q_values(policy, select(batch.next_obs, ends)).best_value()
    return {"returns": gae(batch.reward, batch.discount, continues, batch.max_q, next_max_q, policy.cfg.q_lambda)[1]}


def pqn_loss(policy: PQN, batch: Columns) -> Loss:
    q = q_values(policy, batch.obs).value(batch.action)
    return Loss((q - batch.returns).square().mean(), {"q": q.mean()})


PQNPolicy = SimpleQPolicy.with_updates(
    "PQNPolicy",
    settings=PQNSettings,
    trains_on="fragments",
    after_init=None,  # which would add a target network
    extra_action_out_fn=record_max_q,
    postprocess_fn=add_lambda_returns,
    loss_fn=pqn_loss,
    compile=True,
)
