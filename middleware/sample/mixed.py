"""Batches that are part recorded data and part replay, as in RLPD (Ball 2023)."""

from collections.abc import Mapping
from typing import Any, cast

from engine import (
    Columns,
    ConfigError,
    Dataset,
    Fraction,
    Mark,
    Middleware,
    ReplayBuffer,
    Role,
    join_rows,
    row_count,
    setting,
    stage,
)
from middleware import Sampler, recorded_transitions
from policies import BuiltPolicy, Policy

_NOT_LEARNED_FROM = {"state_in", "env_info"}  # columns of replay that a dataset may lack


class _MixedSampler(Sampler):
    def __init__(
        self, cfg: Mapping[str, Any], buffer_: ReplayBuffer, dataset: Dataset, policy: BuiltPolicy, share: float
    ) -> None:
        super().__init__(cfg, buffer_)
        self._recorded_rows = round(share * self.batch_size)
        if not 0 < self._recorded_rows < self.batch_size:
            raise ConfigError(
                f"mixed_sampler's share of {share:g} takes {self._recorded_rows} of a batch's {self.batch_size} rows "
                "from the dataset. It needs some from there, and some from replay."
            )
        rows = recorded_transitions(dataset, policy)
        self._recorded = ReplayBuffer(row_count(rows))
        self._recorded.push(rows)

    def draw(self, beta: float) -> Columns:
        length = None if self.nstep == 1 else self.nstep
        counts = (self._recorded, self._recorded_rows), (self.buffer, self.batch_size - self._recorded_rows)
        recorded, own = (each.gather(each.draw(count, self.rng), length, beta, self.device) for each, count in counts)
        if missing := own.keys() - recorded.keys() - _NOT_LEARNED_FROM:
            raise ConfigError(
                f"Replay has the columns {sorted(missing)}, which the dataset lacks, so mixed_sampler cannot join "
                "their rows. Use an algorithm and stages that store only transitions, such as sac."
            )
        return join_rows([recorded, Columns({name: own[name] for name in recorded})])


@stage(
    roles=[Role.LEARNER],
    writes=["train_data"],
    forbids={Mark.FOLDED: "The dataset holds single steps, so move {by} to after it."},
    adds=Mark.REPLAYED,
)
def mixed_sampler(
    cfg: Mapping[str, Any], buffer_: ReplayBuffer, dataset: Dataset, policy: Policy, share: Fraction = 0.5
) -> Middleware:
    """In place of `replay_sampler`: draw this share of each batch from a dataset, and the rest from replay.

    The policy's normaliser counts the dataset once, beside the steps that are collected.
    """
    if buffer_.prioritized or setting(cfg, "replay.prioritized", False):
        raise ConfigError("mixed_sampler draws its rows evenly. Set replay.prioritized=false.")
    if policy.takes_sequences:
        raise ConfigError(f"mixed_sampler draws transitions, but {type(policy).__name__} trains on sequences. Use dqn.")
    return _MixedSampler(cfg, buffer_, dataset, cast(BuiltPolicy, policy), share)
