"""Model-based policy optimisation (Janner 2019): a sampler whose rows are mostly imagined."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from engine import (
    Columns,
    ConfigError,
    Context,
    Mark,
    Middleware,
    ReplayBuffer,
    Role,
    concatenate,
    discount_of,
    map_columns,
    row_count,
    select,
    setting,
    stage,
    task,
    value_at,
)
from middleware import Sampler
from middleware.model_based.dynamics import DynamicsEnsemble, filled_slots, is_held_out
from middleware.model_based.env_functions import KnownRules
from middleware.model_based.settings import MbpoSettings, check_suits_mbpo
from policies import BuiltPolicy, Policy

_COLUMNS = ("action", "reward", "terminated", "truncated", "discount", "obs", "next_obs")


class _ImaginingSampler(Sampler):
    draws_on_device = False  # each refit reads all of replay, and the imagined rows are on the host

    def __init__(self, cfg: Mapping[str, Any], buffer_: ReplayBuffer, policy: BuiltPolicy) -> None:
        super().__init__(cfg, buffer_)
        self._settings = settings = MbpoSettings.check(cfg.get("mbpo"), "mbpo")
        self._policy, self._gamma = policy, setting(cfg, "policy.discount_factor")
        self._rules = KnownRules("mbpo", "learned", settings.terminated, policy.action_space)
        spaces = policy.observation_space, policy.action_space
        seed, rng = setting(cfg, "seed", 0), task.rng("dynamics")
        self.ensemble = DynamicsEnsemble(*spaces, settings.model, seed, rng, steps_per_fit=settings.refit_every)
        self.imagined = Columns()
        self._counts: list[int] = []  # the imagined rows of each refit, oldest first
        self._period = -1  # of the last refit

    def __call__(self, ctx: Context) -> Iterator[None] | None:
        self._ctx = ctx
        return super().__call__(ctx)

    def lacking(self) -> str | None:
        if (rows := super().lacking()) or self._counts:
            return rows
        held_out = self._is_held_out(filled_slots(self.buffer))
        return "rows to fit a model to and to hold out" if held_out.all() or not held_out.any() else None

    def draw(self, beta: float) -> Columns:
        if (period := self._ctx.env_step // self._settings.refit_every) != self._period:
            self._period = period
            self._refit(self._ctx)
        real_count = round(self._settings.real_share * self.batch_size)
        chosen = self.rng.integers(sum(self._counts), size=self.batch_size - real_count)
        imagined = map_columns(lambda column: column.take(chosen, 0), self.imagined)  # quicker than indexing
        return concatenate([imagined, self.buffer.gather(self.buffer.draw(real_count, self.rng))])

    def state_dict(self) -> dict[str, Any]:
        own = {"imagined": self.imagined, "counts": self._counts.copy(), "period": self._period}
        return {**super().state_dict(), **own, "ensemble": self.ensemble.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.imagined = map_columns(np.array, Columns(state["imagined"]))
        self._counts, self._period = list(state["counts"]), state["period"]
        self.ensemble.load_state_dict(state["ensemble"])

    def _refit(self, ctx: Context) -> None:
        slots = filled_slots(self.buffer)
        real, held_out = self.buffer.gather(slots), self._is_held_out(slots)
        self._rules.check_against(real)
        stats = self.ensemble.fit(select(real, ~held_out), select(real, held_out))
        length = int(value_at(self._settings.rollout_length, ctx.env_step))
        starts = real["obs"][self.rng.integers(len(slots), size=self._settings.rollouts)]
        fresh = self._rollouts(starts, length, self._policy.exploration(ctx.env_step))
        rows = concatenate([self.imagined, fresh]) if self._counts else fresh
        self._counts = [*self._counts, row_count(fresh)][-self._settings.keep_refits :]
        self.imagined = select(rows, slice(-sum(self._counts), None))
        stats.update(rollout_length=row_count(fresh) / len(starts), imagined_reward=fresh["reward"].mean())
        for name, value in stats.items():
            ctx.log(f"mbpo/{name}", value)

    def _rollouts(self, obs: np.ndarray, length: int, exploration: Mapping[str, Any]) -> Columns:
        """Ended rollouts stay in the batch, unrecorded, since the fast way to act is fixed to a few shapes."""
        steps, going = [], np.ones(len(obs), bool)
        for time in range(length):
            action = self._policy.compute_actions(obs, **exploration)[0]
            next_obs, reward = self.ensemble.step(obs, action, self.rng.choice(self.ensemble.elites, len(obs)))
            terminated = self._rules.terminated(obs, action, next_obs)
            cut = ~terminated & (time == length - 1)  # it bootstraps, as a time limit does
            values = action, reward, terminated, cut, discount_of(terminated, self._gamma), obs, next_obs
            steps.append(select(Columns(zip(_COLUMNS, values, strict=True)), going))
            going, obs = going & ~terminated, obs.copy()
            obs[going] = next_obs[going]
        return concatenate(steps)

    def _is_held_out(self, slots: np.ndarray) -> np.ndarray:
        return is_held_out(slots, self._settings.held_out_share)


@stage(
    roles=[Role.LEARNER],
    writes=["train_data"],
    forbids={Mark.FOLDED: "It fits its model to single steps, so take {by} out."},
    adds=[Mark.REPLAYED, Mark.IMAGINED],
)
def mbpo_data_enhancer(cfg: Mapping[str, Any], buffer_: ReplayBuffer, policy: Policy) -> Middleware:
    """In place of `replay_sampler`: draw `mbpo.real_share` of `ctx.train_data` from replay, and imagine the rest.

    Every `mbpo.refit_every` steps it fits an ensemble to replay, and lets the policy act in that from replayed states.
    """
    check_suits_mbpo(cfg)
    if buffer_.prioritized:
        raise ConfigError("mbpo draws its rows evenly, but this replay is prioritised. Give it a uniform one.")
    if policy.get_initial_state() is not None:
        raise ConfigError(
            f"mbpo starts its rollouts in mid-episode, but {type(policy).__name__} remembers its episode. "
            "Use a model with no memory, and neither policy.action_noise nor policy.explore.correlation."
        )
    return _ImaginingSampler(cfg, buffer_, cast(BuiltPolicy, policy))
