"""Rewards learned from rankings: of the given episodes (T-REX, Brown 2019), or of noisy clones (D-REX, Brown 2020)."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.config.schema import EngineSettings
from engine.data.columns import Columns, concatenate, row_count, select
from engine.envs.make import Envs
from engine.errors import ConfigError
from middleware.collect.recording import Behaviour, recorded
from middleware.reward_models.demonstrated import Demonstrated
from middleware.reward_models.inputs import InputNetwork
from middleware.reward_models.marks import row_wise

_SAMPLE = 4096  # rows that the reward's mean and deviation are taken over


def ranking_loss(worse: Tensor, better: Tensor, real: Tensor, penalty: float) -> Tensor:
    """The rewards of [pairs, steps] snippets. A pair has the same `real` steps, so length tells nothing."""
    margin = ((better - worse) * real).sum(1)
    return F.softplus(-margin).mean() + penalty * ((worse.square() + better.square()) * real).sum() / (2 * real.sum())


class TrexRewardModel(Demonstrated):
    name = "trex"
    ending_bias = "has an arbitrary zero, so it may pay for ending an episode, or for not ending it"
    needs_rewards = True

    @row_wise
    def compute_reward(self, rows: Columns) -> Tensor:
        """The lowest of the networks', since each goes its own way where there was no data."""
        fitted = self.fitted
        return ((self._raw(self.features(rows)) - fitted["mean"]) / fitted["deviation"]).amin(1)

    def compute_loss(self, rows: Columns) -> Tensor:
        """Of each network, on snippets of its own."""
        losses = []
        for name, network in self.networks.items():
            worse, better = network(rows[name].features).reshape(2, *rows[name].real.shape)
            losses.append(ranking_loss(worse, better, rows[name].real, self.settings.output_penalty))
        return torch.stack(losses)

    def _ranked(self) -> tuple[Sequence[Columns], np.ndarray]:
        """Episodes, and a score for each. Only the order of the scores counts."""
        returns = self.demonstrations.returns
        if np.ptp(returns) == 0:
            raise ConfigError(
                f"trex ranks episodes by their return, but all {len(returns)} in data.source have the same. "
                "Record episodes of mixed quality, or use drex."
            )
        return list(self.demonstrations.episodes()), returns

    def fit(self) -> dict[str, Any]:
        episodes, scores = self._ranked()
        if any(episode.terminated.any() for episode in episodes):
            self._note_terminations()
        lengths, features = np.array([row_count(each) for each in episodes]), self._inputs.of(concatenate(episodes))
        for _ in range(self.settings.updates):
            drawn = {name: self._snippets(lengths, scores) for name in self.networks}
            stats = self.learn_on_batch(
                {
                    name: Columns(features=select(features, self.on_device(rows.ravel())), real=real)
                    for name, (rows, real) in drawn.items()
                }
            )
        with torch.no_grad():
            rewards = self._raw(select(features, self.on_device(self._draw(lengths.sum(), _SAMPLE))))
        return {**stats, "mean": rewards.mean(0), "deviation": rewards.std(0) + 1e-8}

    def _snippets(self, lengths: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of [worse and better, pairs, steps], and which of [pairs, steps] are not padding."""
        rng, order = self.rng, np.argsort(scores, kind="stable")
        first_better = np.searchsorted(scores[order], scores[order], side="right")
        chances = len(order) - first_better  # so that each pair of unequal episodes is as likely
        lower = rng.choice(len(order), self.settings.batch_size, p=chances / chances.sum())
        pairs = order[np.stack([lower, rng.integers(first_better[lower], len(order))])]
        length = np.minimum(lengths[pairs].min(0), self.settings.snippet_length)
        starts = (np.cumsum(lengths) - lengths)[pairs] + rng.integers(lengths[pairs] - length + 1)
        steps = np.arange(min(lengths.max(), self.settings.snippet_length))
        real = steps < length[:, None]
        return starts[..., None] + steps * real, real

    def _raw(self, features: Columns) -> Tensor:
        return torch.cat([network(features) for network in self.networks.values()], dim=1)

    def make_networks(self) -> dict[str, nn.Module]:
        sizes = [*self.settings.hidden_sizes, 1]
        return {str(index): InputNetwork(self._inputs, sizes) for index in range(self.settings.ensemble_size)}


class DrexRewardModel(TrexRewardModel):
    name = "drex"
    needs_rewards = False

    def _ranked(self) -> tuple[Sequence[Columns], np.ndarray]:
        clone, settings = self._trained(self._new_clone()), self.settings
        episodes: list[Columns] = []
        longest = EngineSettings.of(self._cfg).eval.max_episode_steps
        with closing(cast(Envs, self._envs).others(self.name)) as envs:
            for share in settings.noise_levels:
                behaviour = Behaviour(clone, envs, False, share, int(self.rng.integers(2**31)))
                episodes += recorded(behaviour, envs, settings.episodes_per_level, longest, [])
        return episodes, -np.repeat(settings.noise_levels, settings.episodes_per_level)
