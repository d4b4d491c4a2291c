"""Whole episodes of a trained policy, made worse on purpose by random actions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.vector.utils import batch_space

from engine.data.columns import Columns, select
from engine.envs.make import Envs
from engine.envs.masks import has_mask
from engine.envs.spaces import SpaceReader, as_policy_actions
from engine.seeding import derive_seed
from middleware.collect.evaluator import play
from middleware.collect.rollout import Episode, fragment_of
from policies.core.built import BuiltPolicy
from policies.networks.joint import distribution_for
from policies.networks.masks import mask_of


class Behaviour:
    """A policy's actions, with a share of them replaced by random ones."""

    def __init__(self, policy: BuiltPolicy, envs: Envs, sample: bool, share: float, seed: int) -> None:
        self.get_initial_state = policy.get_initial_state
        self._policy, self._sample, self._share = policy, sample, share
        self._rng = policy.rng = np.random.default_rng(seed)
        self._space, self._masked = envs.action_space, has_mask(envs.observation_space)
        self._spaces = batch_space(self._space, envs.num_envs)
        self._spaces.seed(derive_seed(seed, "random actions"))

    def compute_actions(self, obs: Any, explore: bool, **memory: Any) -> tuple[np.ndarray, Any, dict[str, Any]]:
        actions, state, _ = self._policy.compute_actions(obs, **memory, explore=self._sample)
        if (replaced := self._rng.random(len(actions)) < self._share).any():
            actions = actions.copy()
            actions[replaced] = self._random_actions(obs)[replaced]
        return actions, state, {}

    def _random_actions(self, obs: Any) -> np.ndarray:
        if not self._masked:
            return as_policy_actions(self._space, SpaceReader(self._space).batch(self._spaces.sample()))
        mask, kind = mask_of(self._policy.on_device(obs)), distribution_for(self._space)
        noise = torch.from_numpy(kind.noise(self._rng, len(mask), self._space))
        return kind(torch.zeros(mask.shape), self._space).masked(mask).sample(noise).numpy()


def recorded(behaviour: Any, envs: Envs, count: int, longest: int, played: list[Episode]) -> Iterator[Columns]:
    """The rows of `count` episodes. Each one's totals are added to `played`."""
    for episode, transitions in play(behaviour, envs, count, longest, record=True):
        rows = select(fragment_of(transitions, gamma=1), np.s_[:, episode.env])
        rows.truncated[-1] |= not rows.terminated[-1]  # it may have been cut off
        played.append(episode)
        yield rows
