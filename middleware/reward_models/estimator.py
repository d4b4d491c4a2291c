"""The stage that puts a reward model's estimate into the data about to be trained on."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from engine.config.schema import setting
from engine.data.batch import Batch, as_array, make_batch, to_arrays
from engine.data.columns import map_columns, select
from engine.data.layouts import swap_axes, valid_of
from engine.errors import ConfigError, NonFiniteError, TreadleError, WiringError
from engine.notices import log
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.pipeline import Slot
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from engine.runner.wiring import Wiring
from engine.schedules import value_at
from middleware import flow
from middleware.settings import RewardModelSettings


class _RewardEstimator:
    def __init__(self, model: Any, settings: RewardModelSettings) -> None:
        self._model, self._weight = model, settings.weight
        self._estimate = getattr(model, "estimate", model)
        self._name = getattr(model, "__name__", type(model).__name__)
        self._replaces = settings.mode == "replace" if settings.mode else getattr(model, "replaces_reward", False)
        self._field: str | None = None
        self._observed: Any = None
        self._silent: bool | None = None  # whether every call so far has returned None and changed nothing
        if isinstance(model, type) or not callable(self._estimate):
            raise ConfigError(f"A reward model is a function, or an object with estimate(batch). Got {model!r}.")

    def on_wired(self, slot: Slot) -> None:
        self._field = slot.writes[0] if slot.writes else None

    def on_finish(self, ctx: Context) -> None:
        if self._silent:
            log.warning(f"The reward model {self._name} never returned or changed a reward. Does it lack a `return`?")

    def on_skipped(self, ctx: Context) -> None:
        self._observe(ctx)

    def __call__(self, ctx: Context) -> None:
        self._observe(ctx)
        name, batch = flow.enhanced_now(ctx, self._field)
        if batch is None:
            return
        columns = to_arrays(batch)
        if "value_gamma" in columns:
            raise WiringError(f"ctx.{name} is already folded. Put reward_estimator before nstep_reward_enhancer.")
        valid = valid_of(columns)
        rows = np.nonzero(valid.T)[::-1] if name == "trajectories" else np.nonzero(valid)
        if not len(rows[0]):
            return
        before = columns["reward"][rows]
        columns.setdefault("env_reward", columns["reward"])
        # Indexing copies, so a model that edits its batch reaches nothing else.
        after = self._rewards(make_batch(select(columns, rows)), before, value_at(self._weight, ctx.env_step))
        ctx.log("reward/env", columns["env_reward"][rows].mean())
        ctx.log(f"reward/{self._name}", (after - before).mean())
        if hasattr(self._model, "update"):
            stats = self._model.update(make_batch(select(columns, rows)))
            for stat, value in stats.items() if isinstance(stats, Mapping) else ():
                ctx.log(f"reward/{self._name}/{stat}", value)
        reward = columns["reward"].astype(np.float32)
        reward[rows] = after
        added = columns.get("bonus", 0) + reward - columns["reward"]
        columns["reward"], columns["bonus"] = reward, np.zeros_like(reward) if self._replaces else added
        setattr(ctx, name, make_batch(columns))
        if name != "train_data":
            self._observed = getattr(ctx, name)

    def _observe(self, ctx: Context) -> None:
        """Show the model each fresh batch once, however often the stage runs in an iteration."""
        name, fresh = flow.collected(ctx)
        if fresh is None or fresh is self._observed or not hasattr(self._model, "observe"):
            return
        self._observed = fresh
        columns = to_arrays(fresh) if name == "trajectories" else swap_axes(to_arrays(fresh))
        self._model.observe(make_batch(map_columns(np.copy, columns)))

    def _rewards(self, batch: Batch, before: np.ndarray, weight: float) -> np.ndarray:
        result = self._estimate(batch)
        edited = result is None or isinstance(result, Batch | Mapping)
        estimate = as_array((batch if result is None else result)["reward"] if edited else result)
        if estimate.shape != before.shape:
            raise TreadleError(
                f"The reward model {self._name} should give one number for each of {len(before)} rows, but its "
                f"result has shape {list(estimate.shape)}."
            )
        if not np.isfinite(estimate).all():
            raise NonFiniteError(f"The reward model {self._name} gave a NaN or an infinity.")
        self._silent = self._silent is not False and result is None and np.array_equal(estimate, before)
        if self._replaces:
            return weight * estimate
        return before + weight * (estimate - before if edited else estimate)


def _wire(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    name = None if arguments["reward_model"] is None else flow.enhanced_field(wiring)
    if name is None:
        return
    marks = wiring.edit(name, flow.REWARDED).marks
    wiring.notes[flow.REWARDED] = wiring.slot.name
    for mark in (flow.FOLDED, flow.POSTPROCESSED, flow.TRAINED_ON):
        if mark in marks:
            fix = f"Put it before {marks[mark]}."
            if mark == flow.FOLDED and flow.FOLDED in wiring.notes:
                fix = f"Move {marks[mark]} from before replay to after {wiring.slot.name}."
            wiring.refuse(f"changes the rewards in ctx.{name} after {marks[mark]} has used them", fix)


@stage(roles=[Role.LEARNER], wire=_wire)
def reward_estimator(
    cfg: Mapping[str, Any], reward_model: Any, *, weight: Any = None, mode: str | None = None
) -> Middleware:
    """Add `weight` times a model's estimate to the reward, or with `mode="replace"` put it in the reward's place.

    It works on `ctx.train_data` after a sampler, else on fresh data, and keeps the environment's reward as
    `env_reward`, and what was added as `bonus`.
    `weight` and `mode` default to those in `cfg.reward_model`. With no model it does nothing.

    The model is a function of a batch of rows, or an object with `estimate(batch)` and optionally
    `observe(trajectories)`, `update(batch)` and `replaces_reward`. It returns one number per row, or else edits the
    batch's reward (in place, or in a batch that it returns), and then its change is what is weighted.
    """
    if reward_model is None:
        return task.void()
    given = {"weight": weight, "mode": mode}
    chosen = {
        key: setting(cfg, f"reward_model.{key}", None) if value is None else value for key, value in given.items()
    }
    settings = RewardModelSettings.check({k: v for k, v in chosen.items() if v is not None}, "reward_model")
    return _RewardEstimator(reward_model, settings)
