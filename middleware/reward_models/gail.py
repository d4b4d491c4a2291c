"""Generative adversarial imitation (Ho and Ermon 2016): pay for rows that a discriminator takes for the expert's."""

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

    @torch.no_grad()
    def estimate(self, batch: Batch) -> Tensor:
        """-log(1 - D)."""
        return F.softplus(self._logits(self._features(batch)))

    def update(self, batch: Batch) -> dict[str, float]:
        own = self._features(batch)

        def loss(rows: Tensor) -> Tensor:
            expert = select(self._expert, self._draw(len(self.demonstrations), len(rows)))
            return discriminator_loss(
                self._logits(expert), self._logits(select(own, rows)), self.settings.entropy_weight
            )

        return {"loss": self._one_pass(row_count(own), loss)}

    def _logits(self, features: Columns) -> Tensor:
        return self.networks.discriminator(features).squeeze(1)

    def _make_networks(self) -> dict[str, nn.Module]:
        return {"discriminator": InputNetwork(self._inputs, [*self.settings.hidden_sizes, 1], "tanh")}
