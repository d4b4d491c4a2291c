"""Self-imitation learning (Oh 2018): a replay of finished episodes beside an on-policy learner."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from engine import (
    Columns,
    ConfigError,
    Context,
    Dataset,
    Mark,
    Middleware,
    ReplayBuffer,
    Role,
    fold_to_episode_ends,
    row_count,
    select,
    stage,
    task,
    value_at,
)
from middleware import EpisodeAssembler
from middleware.learn.settings import SilSettings
from policies import BuiltPolicy, Loss, Policy, predict_rows, self_imitation_loss

log = logging.getLogger("treadle")

_KEPT = ("obs", "action", "reward", "discount", "next_obs", "terminated", "truncated")


class _SelfImitation:
    def __init__(self, settings: SilSettings, policy: BuiltPolicy, dataset: Dataset | None) -> None:
        self._settings, self._policy, self._rng = settings, policy, task.rng("sil")
        self._to_preload = dataset
        self._under_way = EpisodeAssembler(_KEPT, settings.size)
        self._weight = 0.0
        self.buffer = ReplayBuffer(settings.size)
        self.buffer.prioritize(settings.alpha)

    def __call__(self, ctx: Context) -> None:
        if self._to_preload is not None:
            recorded = EpisodeAssembler(_KEPT, self.buffer.size)
            for fragment in self._to_preload.fragments(self._policy.cfg.discount_factor):
                self._store(recorded.add(fragment))
            self._to_preload = None
        if ctx.episodes is not None:
            self._store(self._under_way.add_episodes(ctx.episodes))
        elif ctx.trajectories is not None:
            self._store(self._under_way.add(ctx.trajectories))
        self._weight = value_at(self._settings.weight, ctx.env_step)
        if ctx.train_output is None or not len(self.buffer) or not self._weight:
            return
        self._refresh_priorities()
        for _ in range(self._settings.updates):
            self._imitate(ctx)
        ctx.log("sil/rows", len(self.buffer))

    def on_finish(self, ctx: Context) -> None:
        if not len(self.buffer):
            log.warning("Nothing was imitated: no episode ended. Give the environment a time limit, or run for longer.")

    def state_dict(self) -> dict[str, Any]:
        return {
            "replay": self.buffer.state_dict(),
            "under_way": self._under_way.state_dict(),
            "preloaded": self._to_preload is None,
            "rng": self._rng.bit_generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.buffer.load_state_dict(state["replay"])
        self._under_way.load_state_dict(state["under_way"])
        self._to_preload = None if state["preloaded"] else self._to_preload
        self._rng.bit_generator.state = state["rng"]

    def _store(self, rows: Columns | None) -> None:
        """Whole episodes, whose returns are now known."""
        if rows is not None:
            rows["next_obs"] = select(rows["next_obs"], fold_to_episode_ends(rows))  # a time limit bootstraps there
            self.buffer.push(Columns(rows, priority=self._advantages(rows)))

    def _refresh_priorities(self) -> None:
        """A row that the critic once overrated is never drawn, so only an even sweep finds that it is good now."""
        count = min(self._settings.batch_size * self._settings.updates, len(self.buffer))
        rows = self.buffer.gather(self.buffer.rings.slots_at((np.arange(count) + self._rng.random()) / count))
        self.buffer.update_priorities(rows["row_id"], self._advantages(rows))

    def _imitate(self, ctx: Context) -> None:
        rows = self.buffer.gather(self.buffer.draw(self._settings.batch_size, self._rng))
        stats = self._policy.learn_by(self._loss, rows)
        self.buffer.update_priorities(rows["row_id"], stats.pop("priority"))
        for name, value in stats.items():
            ctx.log(f"sil/{name}", value)

    def _advantages(self, rows: Columns) -> np.ndarray:
        size = self._settings.batch_size * self._settings.updates
        parts = (select(rows, slice(start, start + size)) for start in range(0, row_count(rows), size))
        return np.concatenate([self._policy.compute_td_error(part, self._loss) for part in parts])

    def _loss(self, policy: BuiltPolicy, batch: Columns) -> Loss:
        now = predict_rows(policy, batch)
        returns = batch.reward + batch.discount * now.next_value()
        log_prob = now.distribution.log_prob(batch.action)
        losses, advantage = self_imitation_loss(log_prob, now.value, returns, self._settings.value_weight)
        stats = {"advantage": advantage.mean(), "positive_share": (advantage > 0).float().mean()}
        return Loss(self._weight * losses.mean(), stats, advantage)


def _checked(policy: Policy) -> BuiltPolicy:
    name, on_policy = type(policy).__name__, policy.trains_on in ("fragments", "episodes")
    if not (
        on_policy and isinstance(policy, BuiltPolicy) and hasattr(policy.model, "value") and len(policy.optimizers) == 1
    ):
        raise ConfigError(f"sil needs an on-policy actor-critic with one optimiser, not {name}. Use a2c or ppo.")
    if policy.recurrent:
        raise ConfigError(f"sil replays single rows, but {name} is recurrent. Set policy.model.memory=none.")
    if getattr(policy.cfg, "bonus_head", None):
        raise ConfigError("sil compares each return with one value, but policy.bonus_head makes two. Unset one.")
    return policy


@stage(
    roles=[Role.LEARNER],
    reads=["trajectories|episodes", "train_output"],
    forbids={Mark.FOLDED: "It sums the rewards itself, so take {by} out."},
)
def self_imitation_trainer(cfg: Mapping[str, Any], policy: Policy, dataset: Dataset | None = None) -> Middleware:
    """After the trainer, make `sil.updates` more updates, on past actions whose returns beat the critic's value.

    It keeps the episodes that finish, with their rewards as the trainer saw them, and starts with those of `dataset`.
    """
    settings = SilSettings.check(cfg.get("sil"), "sil")
    if settings.preload and dataset is None:
        raise ConfigError("sil.preload is set, so self_imitation_trainer needs dataset=load_dataset(cfg.data, envs).")
    return _SelfImitation(settings, _checked(policy), dataset)
