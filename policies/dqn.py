"""SimpleQ with double Q-learning (van Hasselt 2016) and a dueling head (Wang 2016).

N-step returns and prioritised replay come from the stages, through `reward`, `discount` and `weight`.
"""

from typing import Any

import torch

from engine.data.columns import Columns
from policies.hooks import Loss
from policies.settings.q_learning import DQNSettings
from policies.simple_q import SimpleQPolicy, q_loss, q_network, simple_q_loss, target_values


def dqn_network(policy: Any) -> Any:
    return q_network(policy, dueling=policy.cfg.dueling)


def dqn_loss(policy: Any, batch: Columns) -> Loss:
    if not policy.cfg.double:
        return simple_q_loss(policy, batch)
    with torch.no_grad():
        best = policy.distribution(batch.next_obs).mode()
        next_value = target_values(policy, batch).value(best)
    return q_loss(policy, batch, next_value)


DQNPolicy = SimpleQPolicy.with_updates(
    "DQNPolicy", settings=DQNSettings, make_model=dqn_network, loss_fn=dqn_loss, compile=True
)
