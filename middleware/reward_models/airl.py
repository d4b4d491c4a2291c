"""Adversarial inverse RL (Fu 2018): a discriminator whose form parts the reward from the shaping that goes with it."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn

from engine.config.schema import setting
from engine.data.batch import Batch
from engine.data.columns import Columns, row_count
from engine.data.transfers import join_rows, opened, take_rows
from engine.datasets.dataset import Dataset
from engine.envs.make import Envs
from engine.errors import ConfigError
from middleware.reward_models.demonstrated import Demonstrated
from middleware.reward_models.gail import discriminator_loss, squared_slope
from middleware.reward_models.inputs import InputNetwork, RowInputs
from middleware.reward_models.marks import row_wise, takes_columns
from middleware.reward_models.samples import EvenSample
from middleware.reward_models.shaping import shaping_term
from policies.core.built import BuiltPolicy
from policies.core.contract import Policy

_COLUMNS = ("obs", "action", "next_obs", "terminated")


class CompressingNetwork(InputNetwork):
    """It reads logarithms of its inputs' sizes. With inputs that were clipped, the reward would be flat far away."""

    def forward(self, features: Any) -> Tensor:
        vector = features["vector"]
        return super().forward({**features, "vector": vector.sign() * vector.abs().log1p()})


class AirlRewardModel(Demonstrated):
    """The logit is g + discount * h(s') - h(s) - log π(a|s). It pays g alone, which holds under other dynamics."""

    name = "airl"
    clip = math.inf
    ending_bias = "has an arbitrary zero, so it may pay for ending an episode, or for not ending it"

    def __init__(self, cfg: Mapping[str, Any], envs: Envs | Dataset, policy: Policy | None = None) -> None:
        super().__init__(cfg, envs)
        self._policy, self._gamma = cast(BuiltPolicy | None, policy), setting(cfg, "policy.discount_factor")
        self._states = RowInputs(envs.observation_space, self.device, clip=self.clip)
        self._earlier = EvenSample(self.settings.earlier_rows)

    def make_networks(self) -> dict[str, nn.Module]:
        sizes = [*self.settings.hidden_sizes, 1]
        return {
            "reward": CompressingNetwork(self._inputs, sizes),
            "potential": CompressingNetwork(self._states, sizes),
        }

    def prepare(self) -> None:
        if self._policy is None:
            raise ConfigError("airl needs the policy's probabilities. Pass make_reward_model policy=policy.")
        if self._policy.recurrent:
            raise ConfigError("airl needs the chance of each expert's action, which a policy with memory cannot give.")
        super().prepare()

    def fit(self) -> dict[str, Any]:
        self._states.count_rows(self.demonstrations.rows)
        return {}

    @row_wise
    def compute_reward(self, rows: Columns) -> Tensor:
        return self.networks.reward(self.features(rows)).squeeze(1)

    @row_wise
    def compute_loss(self, rows: Columns) -> Tensor:
        """Of pairs of rows: the `expert`'s and the policy's `own`."""
        sides, weight = (rows.expert, rows.own), self.settings.gradient_penalty
        vectors = [each.features.vector.requires_grad_() for each in sides if weight]
        expert, own = (self._shaped(each) - each.log_prob for each in sides)
        loss = discriminator_loss(expert, own, entropy_weight=0)
        return loss + weight * squared_slope(torch.cat([expert, own]), vectors) if weight else loss

    @takes_columns
    def update(self, batch: Batch) -> dict[str, float]:
        """One pass over the batch and as many earlier rows, without which g would forget the policy's old mistakes."""
        rows = opened(batch)
        if "behaviour" not in rows:
            raise ConfigError(
                "airl needs the probability of each action, and this policy records none. Use ppo or a2c."
            )
        rows, count = Columns({name: rows[name] for name in _COLUMNS}), row_count(rows)
        self._earlier.add(rows)
        own = join_rows([rows, take_rows(self._earlier.rows(), self._draw(len(self._earlier), count))])
        expert = take_rows(self._steps, self._draw(row_count(self._steps), 2 * count))
        sides = self.on_device(Columns(expert=expert, own=take_rows(own, self.rng.permutation(2 * count))))
        pairs = {name: Columns(self._read(each), log_prob=self._log_prob(each)) for name, each in sides.items()}
        return self._learn(self._minibatches(self._placed(Columns(pairs))))

    def saved_parts(self) -> dict[str, Any]:
        return {**super().saved_parts(), "states": self._states.moments, "earlier": self._earlier}

    @cached_property
    def _steps(self) -> Columns:
        """The demonstrations' rows that have a next observation."""
        rows = self.demonstrations.transitions()
        return opened(self.on_device(Columns({name: rows[name] for name in _COLUMNS})))

    def _read(self, rows: Columns) -> Columns:
        states = {name: self._states(rows[name]) for name in ("obs", "next_obs")}
        return Columns(features=self.features(rows), discount=self._gamma * ~rows["terminated"], **states)

    def _shaped(self, read: Columns) -> Tensor:
        now, later = (self.networks.potential(each).squeeze(1) for each in (read.obs, read.next_obs))
        return self.networks.reward(read.features).squeeze(1) + shaping_term(now, later, read.discount)

    @torch.no_grad()
    def _log_prob(self, rows: Columns) -> Tensor:
        """Under the policy as it is now."""
        assert self._policy is not None
        self._policy.set_training(False)
        seen = self._policy.normalized(Columns(obs=rows["obs"], action=rows["action"]))
        return self._policy.distribution(seen.obs).log_prob(seen.action)
