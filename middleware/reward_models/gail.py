"""Generative adversarial imitation (Ho and Ermon 2016): pay for rows that a discriminator takes for the expert's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.data.batch import Batch, to_tensors
from engine.data.columns import Columns, row_count, select
from engine.datasets.dataset import Dataset
from engine.envs.make import Envs
from middleware.reward_models.absorbing import AbsorbingState
from middleware.reward_models.demonstrated import Demonstrated
from middleware.reward_models.inputs import InputNetwork
from middleware.reward_models.marks import row_wise, takes_columns


def discriminator_loss(expert_logits: Tensor, policy_logits: Tensor, entropy_weight: float) -> Tensor:
    """For each pair of rows. The expert is class 1. A bonus for doubt keeps the logits from saturating."""
    logits = torch.stack([expert_logits, policy_logits])
    entropy = (F.softplus(logits) - logits * logits.sigmoid()).mean(0)
    return F.softplus(-expert_logits) + F.softplus(policy_logits) - entropy_weight * entropy


def squared_slope(logits: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """For each row, the squared gradient of its logit (Mescheder 2018), as a mean over the `inputs`."""
    slopes = torch.autograd.grad(logits.sum(), inputs, create_graph=True)
    return torch.stack(slopes).square().sum(2).mean(0)


class GailRewardModel(Demonstrated):
    name = "gail"

    def __init__(self, cfg: Mapping[str, Any], envs: Envs | Dataset) -> None:
        super().__init__(cfg, envs)
        self._absorbing = AbsorbingState(self.device)

    @row_wise
    def compute_reward(self, rows: Columns) -> Tensor:
        """-log(1 - D), less the absorbing state's."""
        reward = F.softplus(self._logits(self.features(rows)))
        return reward - self._absorbing.reward if self._absorbs else reward

    @takes_columns
    def update(self, batch: Batch) -> dict[str, float]:
        """One pass over the batch, each minibatch against as many of the expert's rows."""
        own, size = self.features(batch), self.settings.batch_size
        if self._absorbs and "terminated" in (given := to_tensors(batch)):
            self._absorbing.count(self.on_device(given["terminated"]))
        order = self.rng.permutation(row_count(own))
        drawn = [self._draw(len(self.demonstrations), len(order[at : at + size])) for at in range(0, len(order), size)]
        theirs, ours = self._placed(np.stack([np.concatenate(drawn), order]))
        pairs = Columns(expert=select(self._placed(self._expert), theirs), own=select(self._placed(own), ours))
        return self._learn(self._minibatches(pairs))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A run that began before there were absorbing states goes on without, as its critic has learned."""
        super().load_state_dict({"absorbing": AbsorbingState(self.device).state_dict(), **state})

    @property
    def _absorbs(self) -> bool:
        """If the expert never terminates, the absorbing state is not the expert's, and pays 0."""
        return self._absorbing.expert_rate > 0

    def _note_terminations(self) -> None:
        if self.settings.absorbing and not self._absorbs:
            self._notices.warn(
                "This run began without absorbing states, and goes on so: gail pays for not ending an episode. "
                "A new run has them."
            )

    def fit(self) -> dict[str, Any]:
        if self.settings.absorbing:
            self._absorbing.expert_rate = float(self.demonstrations.rows.terminated.mean())
        return {}

    def saved_parts(self) -> dict[str, Any]:
        return {**super().saved_parts(), "absorbing": self._absorbing}

    @row_wise
    def compute_loss(self, rows: Columns) -> Tensor:
        """Of pairs of features: the `expert`'s and the policy's `own`."""
        expert, own, weight = rows.expert, rows.own, self.settings.gradient_penalty
        vectors = [each.vector.requires_grad_() for each in (expert, own) if weight]
        expert_logits, own_logits = self._logits(expert), self._logits(own)
        loss = discriminator_loss(expert_logits, own_logits, self.settings.entropy_weight)
        return loss + weight * squared_slope(torch.cat([expert_logits, own_logits]), vectors) if weight else loss

    def _logits(self, features: Columns) -> Tensor:
        return self.networks.discriminator(features).squeeze(1)

    def make_networks(self) -> dict[str, nn.Module]:
        return {"discriminator": InputNetwork(self._inputs, [*self.settings.hidden_sizes, 1], "tanh")}
