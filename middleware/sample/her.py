"""Hindsight experience replay (Andrychowicz 2017): train on goals that were reached, as if they had been wanted."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from engine import Columns, ConfigError, Envs, Mark, Middleware, ReplayBuffer, Role, setting, stage
from middleware import Sampler
from middleware.sample.goal_functions import Values
from middleware.sample.goals import ACHIEVED, DESIRED, INFO, GoalJudge, Goals
from middleware.sample.her_episodes import EpisodeModel, relabelled_episodes
from middleware.sample.settings import HerSettings


def _refuse_sequences(cfg: Mapping[str, Any]) -> None:
    if setting(cfg, "policy.sequence", None) is not None:
        raise ConfigError(
            "her cannot relabel sequences (policy.sequence, as in r2d2): their stored recurrent states remember the "
            "original goal. Set her=null, or use dqn."
        )


class HerRewardModel:
    """Chooses substitute goals, as `cfg.her` says, and works out what the rows would have been under them."""

    def __init__(self, cfg: Mapping[str, Any], envs: Envs) -> None:
        _refuse_sequences(cfg)
        settings = HerSettings.check(cfg.get("her"), "her")
        self.strategy, self.copies, self.episode_size = settings.strategy, settings.copies, settings.episode_size
        self._gamma = setting(cfg, "policy.discount_factor")
        self._judge = GoalJudge(envs, settings)

    @property
    def success_ends_episodes(self) -> bool:
        """Whether an episode has shown that it does. The sampler keeps this in checkpoints."""
        return self._judge.success_ends_episodes

    @success_ends_episodes.setter
    def success_ends_episodes(self, ends: bool) -> None:
        self._judge.success_ends_episodes = ends

    def choose_goals(self, buffer_: ReplayBuffer, slots: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each row, a goal that a stored step of its episode achieved."""
        return buffer_.next_observations(self._goal_slots(buffer_, slots, rng), ACHIEVED)

    def relabel(self, batch: Columns, goals: np.ndarray) -> None:
        """Give the batch's first rows or windows one of `goals` each, in place."""
        self._judge.rewrite(batch, len(goals), _substitute(batch, goals), self._gamma)

    def draw_on_device(
        self, buffer_: ReplayBuffer, located: Columns, slots: np.ndarray, rng: np.random.Generator
    ) -> Columns:
        """Take what replay has `located`, and relabel the first rows, which are in `slots`. No goal crosses."""
        located["_goals"] = buffer_.locate_next(self._goal_slots(buffer_, slots, rng), ACHIEVED)
        info = {INFO: buffer_.take(located.pop(INFO), on_host=True)} if INFO in located else {}
        batch = Columns(buffer_.take(located), **info)
        judged = _substitute(batch, batch.pop("_goals"))
        if self._judge.device is None:
            wanted = {name: located["next_obs"][name] for name in (ACHIEVED, DESIRED)}
            on_host = buffer_.take(Columns(next_obs=wanted, goals=located["_goals"]), on_host=True)
            judged = _substitute(on_host, on_host["goals"])
        self._judge.rewrite(batch, len(slots), judged, self._gamma)
        return batch

    def _goal_slots(self, buffer_: ReplayBuffer, slots: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        before, after = buffer_.rings.episode_span(slots)
        first = {"future": 0, "final": after, "episode": -before}[self.strategy]
        steps = first + (rng.random(len(slots)) * (after - first + 1)).astype(np.int64)
        return buffer_.rings.shift(slots, steps)


def _substitute(batch: Columns, goals: Values) -> Goals:
    """Write the goals into the first rows or windows."""
    count, flat, after = len(goals), (-1, *goals.shape[1:]), batch["next_obs"]
    desired = after[DESIRED][:count]
    original = desired.copy() if isinstance(desired, np.ndarray) else desired.clone()
    desired[...] = goals[:, None] if desired.ndim > goals.ndim else goals
    if "obs" in batch:
        batch["obs"][DESIRED][:count] = desired
    return Goals(after[ACHIEVED][:count].reshape(flat), original.reshape(flat), desired.reshape(flat))


def _without_info(batch: Columns) -> Columns:
    batch.pop(INFO, None)
    return batch


class _HerSampler(Sampler):
    def __init__(self, cfg: Mapping[str, Any], buffer_: ReplayBuffer, model: HerRewardModel) -> None:
        _refuse_sequences(cfg)
        # A model with its own way to choose goals, or to relabel, gets arrays.
        own = ("choose_goals", "relabel")
        self._takes_episodes = hasattr(model, "estimate")
        if not hasattr(model, "episode_size") or not (
            self._takes_episodes or all(hasattr(model, each) for each in own)
        ):
            raise ConfigError(
                f"A HER model is a HerRewardModel, or has `episode_size` and estimate(episode). Got {model!r}."
            )
        is_plain = all(getattr(type(model), name, None) is getattr(HerRewardModel, name) for name in own)
        self.draws_on_device = is_plain and not self._takes_episodes
        super().__init__(cfg, buffer_)
        self._model, self._gamma = model, setting(cfg, "policy.discount_factor")
        self._episodes = model.episode_size or (self.batch_size if self._takes_episodes else None)
        if self._episodes is not None and buffer_.prioritized:
            raise ConfigError(
                "her.episode_size draws whole episodes, as does a HER model with estimate(episode), but priorities "
                "belong to rows. Unset it, or replay.prioritized."
            )

    def lacking(self) -> str | None:
        wanted = self._episodes
        if wanted is None:
            return super().lacking()
        return f"{wanted} episodes (her.episode_size)" if self.buffer.rings.episodes < wanted else None

    def draw(self, beta: float) -> Columns:
        if self._takes_episodes and self._episodes:
            episodes = [_without_info(self.buffer.gather(slots)) for slots in self._episode_slots(self._episodes)]
            return relabelled_episodes(cast(EpisodeModel, self._model), episodes, self._gamma, self.nstep)
        return _without_info(self._relabelled_rows(beta))

    def state_dict(self) -> dict[str, Any]:
        ends = getattr(self._model, "success_ends_episodes", False)
        return {**super().state_dict(), "success_ends_episodes": ends}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if hasattr(self._model, "success_ends_episodes"):
            self._model.success_ends_episodes = state.get("success_ends_episodes", False)

    def _relabelled_rows(self, beta: float) -> Columns:
        model, copies = self._model, self._model.copies
        if model.episode_size is None:
            slots = self.buffer.draw(self.batch_size, self.rng)
            relabelled = self.rng.binomial(len(slots), copies / (copies + 1))
        else:
            originals = np.concatenate(self._episode_slots(model.episode_size))
            slots, relabelled = np.tile(originals, copies + 1), len(originals) * copies
        length = None if self.nstep == 1 else self.nstep
        if relabelled and self.device is not None:
            located = self.buffer.locate(slots, length, beta)
            return model.draw_on_device(self.buffer, located, slots[:relabelled], self.rng)
        batch = self.buffer.gather(slots, length, beta, self.device)
        if relabelled:
            model.relabel(batch, model.choose_goals(self.buffer, slots[:relabelled], self.rng))
        return batch

    def _episode_slots(self, episodes: int) -> list[np.ndarray]:
        rings = self.buffer.rings
        ends = self.rng.choice(rings.episode_ends(), episodes, replace=False)
        earlier_rows = rings.episode_span(ends)[0]
        steps = np.concatenate([np.arange(-count, 1) for count in earlier_rows])
        return np.split(rings.shift(ends.repeat(earlier_rows + 1), steps), np.cumsum(earlier_rows + 1)[:-1])


@stage(roles=[Role.LEARNER], writes=["train_data"], adds=[Mark.REPLAYED, Mark.RELABELLED])
def her_data_enhancer(
    cfg: Mapping[str, Any], buffer_: ReplayBuffer, her_reward_model: HerRewardModel | EpisodeModel
) -> Middleware:
    """Draw from replay into `ctx.train_data`, with `copies` relabelled rows for each original. Replay is unchanged.

    It draws every row of `her_reward_model.episode_size` episodes if that is set, else `policy.learn.batch_size` rows.
    A model with `estimate(episode)` is given each episode instead, and the batch is the episodes that it returns.
    """
    return _HerSampler(cfg, buffer_, cast(HerRewardModel, her_reward_model))
