"""Generative adversarial imitation (Ho and Ermon 2016): pay for rows that a discriminator takes for the expert's."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.data.batch import Batch
from engine.data.columns import Columns, row_count, select
from middleware.reward_models.demonstrated import Demonstrated
from middleware.reward_models.inputs import InputNetwork


def discriminator_loss(expert_logits: Tensor, policy_logits: Tensor, entropy_weight: float) -> Tensor:
    """The expert is class 1. A bonus for doubt keeps the logits from saturating."""
    logits = torch.cat([expert_logits, policy_logits])
    entropy = (F.softplus(logits) - logits * logits.sigmoid()).mean()
    return F.softplus(-expert_logits).mean() + F.softplus(policy_logits).mean() - entropy_weight * entropy


class GailRewardModel(Demonstrated):
    name = "gail"

    def _estimate(self, rows: Columns) -> Tensor:
        """-log(1 - D)."""
        return F.softplus(self._logits(self._features(rows)))

    def update(self, batch: Batch) -> dict[str, float]:
        """One pass over the batch, each minibatch against as many of the expert's rows."""
        own, size = self._features(batch), self.settings.batch_size
        order = self._rng.permutation(row_count(own))
        drawn = [self._draw(len(self.demonstrations), len(order[at : at + size])) for at in range(0, len(order), size)]
        minibatches = self._here(np.stack([np.concatenate(drawn), order])).split(size, dim=1)

        def loss(rows: Tensor) -> Tensor:
            logits = self._logits(select(self._expert, rows[0])), self._logits(select(own, rows[1]))
            return discriminator_loss(*logits, self.settings.entropy_weight)

        return {"loss": self._train(map(loss, minibatches))}

    def _logits(self, features: Columns) -> Tensor:
        return self.networks.discriminator(features).squeeze(1)

    def _make_networks(self) -> dict[str, nn.Module]:
        return {"discriminator": InputNetwork(self._inputs, [*self.settings.hidden_sizes, 1], "tanh")}
