"""Rewards learned from rankings: of the given episodes (T-REX, Brown 2019), or of noisy clones (D-REX, Brown 2020)."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from engine.config.schema import EngineSettings
from engine.data.columns import Columns, concatenate, row_count, select
from engine.envs.make import Envs
from engine.errors import ConfigError
from middleware.collect.recording import Behaviour, recorded
from middleware.reward_models.demonstrated import Demonstrated
from middleware.reward_models.marks import row_wise
from middleware.reward_models.rankings import ensemble_losses, ensemble_rewards, make_ensemble, pairs_of

_SAMPLE = 4096  # rows that the reward's mean and deviation are taken over


class TrexRewardModel(Demonstrated):
    name = "trex"
    ending_bias = "has an arbitrary zero, so it may pay for ending an episode, or for not ending it"
    needs_rewards = True

    @row_wise
    def compute_reward(self, rows: Columns) -> Tensor:
        """The lowest of the networks', since each goes its own way where there was no data."""
        fitted, rewards = self.fitted, ensemble_rewards(self.networks, self.features(rows))
        return ((rewards - fitted["mean"]) / fitted["deviation"]).amin(1)

    def compute_loss(self, rows: Columns) -> Tensor:
        return ensemble_losses(self.networks, rows, self.settings.output_penalty)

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
            stats = self.learn_on_batch({name: self._snippets(features, lengths, scores) for name in self.networks})
        with torch.no_grad():
            sample = select(features, self.on_device(self._draw(lengths.sum(), _SAMPLE)))
            rewards = ensemble_rewards(self.networks, sample)
        return {**stats, "mean": rewards.mean(0), "deviation": rewards.std(0) + 1e-8}

    def _snippets(self, features: Columns, lengths: np.ndarray, scores: np.ndarray) -> Columns:
        """Pairs of a worse and a better one. The two have the same number of steps, so length tells nothing."""
        rng, order = self.rng, np.argsort(scores, kind="stable")
        first_better = np.searchsorted(scores[order], scores[order], side="right")
        chances = len(order) - first_better  # so that each pair of unequal episodes is as likely
        lower = rng.choice(len(order), self.settings.batch_size, p=chances / chances.sum())
        pairs = order[np.stack([lower, rng.integers(first_better[lower], len(order))])]
        length = np.minimum(lengths[pairs].min(0), self.settings.snippet_length)
        starts = (np.cumsum(lengths) - lengths)[pairs] + rng.integers(lengths[pairs] - length + 1)
        steps = min(lengths.max(), self.settings.snippet_length)
        return pairs_of(features, starts, np.stack([length, length]), np.ones(len(length)), steps)

    def make_networks(self) -> dict[str, nn.Module]:
        return make_ensemble(self._inputs, self.settings.hidden_sizes, self.settings.ensemble_size)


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
