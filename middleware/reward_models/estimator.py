"""The stage that puts a reward model's estimate into the data about to be trained on."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from engine.config.schedules import Schedule
from engine.config.schema import setting
from engine.data.batch import Batch, make_batch
from engine.data.columns import Columns
from engine.data.layouts import swap_axes, valid_of
from engine.data.transfers import batch_in_one_place, copied, device_of, opened, to_device, to_host
from engine.datasets.dataset import Dataset
from engine.devices import choose_device
from engine.errors import ConfigError, WiringError
from engine.notices import log
from engine.runner.context import Context, set_lazy
from engine.runner.contract import follow
from engine.runner.declaration import Declaration, Middleware
from engine.runner.marks import ANY_DATA, Mark
from engine.runner.pipeline import Slot
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from engine.runner.wiring import Wiring, note_of
from middleware import flow
from middleware.reward_models.audit import RewardAudit, correlation
from middleware.reward_models.combined import Combined, observe_recorded
from middleware.reward_models.settings import RewardModelSettings, models_in
from middleware.reward_models.streams import rows_at
from middleware.reward_models.weighted import Weighted, name_of_model

_NUMBERS = {"valid", "reward", "env_reward", "bonus", "bonus_scale"}  # all that the estimator itself reads


class _RewardEstimator:
    may_start_fresh = True  # the first release's had no state

    def __init__(self, cfg: Mapping[str, Any], models: list[Weighted]) -> None:
        self._models, self._device = models, choose_device(task.settings.run.device)
        self._bonus_readers = [key for key in ("policy.bonus_head", "policy.family") if setting(cfg, key, None)]
        self.recorders = [each.name for each in models if each.records_columns]
        self._field: str | None = None
        self._observed: Any = None
        self._audit = RewardAudit(task.settings.run.env_steps)

    def on_wired(self, slot: Slot) -> None:
        self._field = slot.writes[0] if slot.writes else None

    def on_start(self, ctx: Context) -> None:
        for each in self._having("prepare"):
            each.model.prepare()
        for key in self._bonus_readers if all(each.replaces for each in self._models) else ():
            log.warning(
                f"{key} gets no bonus from {self._models[0].name}, which replaces the reward. "
                "Set the model's mode=add, or train without that setting."
            )

    def on_finish(self, ctx: Context) -> None:
        for each in self._having("after_run"):
            each.model.after_run()
        for each in self._models:
            if each.silent:
                log.warning(
                    f"The reward model {each.name} never returned or changed a reward. Does it lack a `return`?"
                )

    def on_skipped(self, ctx: Context) -> None:
        self.observe(ctx)

    def before_store(self, ctx: Context) -> None:
        if self.recorders and self._field not in flow.TIME_AXIS:  # their columns must be in replay with the rows
            self.observe(ctx)

    def __call__(self, ctx: Context) -> None:
        self.observe(ctx)
        name, batch = flow.enhanced_now(ctx, self._field)
        if batch is None:
            return
        columns = opened(batch)
        if "value_gamma" in columns:
            raise WiringError(f"ctx.{name} is already folded. Put reward_estimator before nstep_reward_enhancer.")
        columns.setdefault("env_reward", columns["reward"])
        numbers = Columns({key: columns[key] for key in columns.keys() & _NUMBERS})
        numbers = numbers if device_of(numbers) is None else to_host(numbers)
        valid = valid_of(numbers)
        rows = np.nonzero(valid.T)[::-1] if name == "trajectories" else np.nonzero(valid)
        if not len(rows[0]):
            return
        ctx.log("reward/env", numbers["env_reward"][rows].sum() / len(rows[0]))  # `mean` is several times as slow
        is_whole = valid.ndim == 1 and len(rows[0]) == len(valid)
        batch_for = self._copies_of(columns if is_whole else rows_at(columns, rows, valid.shape))
        columns = Columns(columns, **self._changed_rewards(ctx, numbers, rows, batch_for))
        set_lazy(ctx, name, columns, batch_in_one_place)
        if name != "train_data":
            self._observed = getattr(ctx, name)

    def observe(self, ctx: Context) -> None:
        """Show the models each fresh batch once, however often the stage runs, and keep the columns they record."""
        name, fresh = flow.collected(ctx)
        if fresh is None or fresh is self._observed:
            return
        watchers = self._having("observe")
        if not (watchers or any(each.is_audited for each in self._models)):
            return
        time_first = swap_axes if name == "episodes" else Columns
        columns, recorded = opened(fresh), Columns()
        batch_for = self._copies_of(time_first(columns))
        for each in watchers:
            recorded.update(time_first(each.observe(batch_for(each, "observe"))))
        if recorded:
            setattr(ctx, name, batch_in_one_place(Columns({**columns, **recorded})))
        self._observed = getattr(ctx, name)
        if audited := {each.name: partial(self._estimate, each) for each in self._models if each.is_audited}:
            self._audit.add(ctx, Columns({**columns, **recorded}), audited)

    def state_dict(self) -> dict[str, Any]:
        return {"audit": self._audit.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._audit.load_state_dict(state["audit"])

    def _estimate(self, each: Weighted, rows: Columns) -> np.ndarray:
        return each.unweighted(self._copies_of(rows)(each, "estimate"), rows["reward"])

    def _copies_of(self, columns: Columns) -> Callable[[Weighted, str], Batch]:
        """Gives a method a copy to edit as it likes, where its model works. Columns cross once at most, each way."""

        def given(each: Weighted, method: str, columns: Columns) -> Batch:
            return columns if each.takes_columns(method) else make_batch(copied(columns))

        if self._device.type == "cpu" and device_of(columns) is None:
            return lambda each, method: given(each, method, columns)
        placed = cache(lambda on_device: to_device(columns, self._device) if on_device else to_host(columns))
        return lambda each, method: given(each, method, placed(each.works_on_device))

    def _changed_rewards(
        self, ctx: Context, columns: Columns, rows: tuple[np.ndarray, ...], batch_for: Callable[[Weighted, str], Batch]
    ) -> dict[str, np.ndarray]:
        reward, bonus = columns["reward"].astype(np.float32), np.zeros(columns["reward"].shape, np.float32)
        if any(each.replaces for each in self._models):
            reward[rows] = 0
        else:
            bonus += columns.get("bonus", 0)
        for each in self._models:
            part = each.part(batch_for(each, "estimate"), columns["reward"][rows], ctx.env_step)
            if not each.replaces:
                part = part * columns["bonus_scale"][rows] if "bonus_scale" in columns else part
                bonus[rows] += part
            reward[rows] += part
            ctx.log(f"reward/{each.name}", part.sum() / len(part))
            fit = correlation(part, columns["env_reward"][rows]) if each.replaces or each.is_audited else None
            if fit is not None:
                ctx.log(f"reward/{each.name}/correlation", fit)
            stats = each.update(batch_for(each, "update")) if hasattr(each.model, "update") else {}
            for stat, value in stats.items():
                ctx.log(f"reward/{each.name}/{stat}", value)
        return {"reward": reward, "bonus": bonus}

    def _having(self, method: str) -> list[Weighted]:
        return [each for each in self._models if hasattr(each.model, method)]


def _wire(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    """With no model it uses no field. Only the learner's, which is built, can say whether a model records columns."""
    if arguments["reward_model"] is None:
        return
    follow(wiring, Declaration("", reads=(ANY_DATA,), writes=(ANY_DATA,), adds=Mark.REWARDED))
    recorders = getattr(wiring.slot.middleware, "recorders", None)
    if recorders and "train_data" in wiring.slot.writes and note_of("data_pusher") not in wiring.notes:
        problem = f"has {recorders[0]}, which must see each row before replay stores it"
        wiring.refuse(problem, "Put a data_pusher earlier.")


@stage(roles=[Role.LEARNER], wire=_wire)
def reward_estimator(
    cfg: Mapping[str, Any],
    reward_model: Any,
    *,
    weight: Schedule | None = None,
    mode: str | None = None,
    dataset: Dataset | None = None,
) -> Middleware:
    """Add `weight` times a model's estimate to the reward, or with `mode="replace"` put it in the reward's place.

    It works on `ctx.train_data` after a sampler, else on fresh data, and keeps the environment's reward as
    `env_reward`, and what was added as `bonus`.
    `weight` and `mode` default to those in `cfg.reward_model`. With no model it does nothing. Where nothing is
    collected, give it the `dataset`, which the model then observes first.

    The model is a function of a batch of rows, or an object with `estimate(batch)` and optionally `prepare()`,
    `observe(trajectories)`, `update(batch)`, `replaces_reward`, `audited`, `records_columns` and `works_on_device`.
    It returns one number per row, or else edits the batch's reward (in place, or in a batch that it returns), and then
    its change is what is weighted.
    """
    if reward_model is None:
        return task.void()
    if dataset is not None and hasattr(reward_model, "observe"):
        for trajectories in dataset.fragments(setting(cfg, "policy.discount_factor")):
            observe_recorded(reward_model, trajectories)
    given = {key: value for key, value in (("weight", weight), ("mode", mode)) if value is not None}
    configured = models_in(cfg)
    if isinstance(reward_model, Combined):
        if key := next(iter(given), None):
            raise ConfigError(f"With several reward models, each has its own {key}. Set reward_model.NAME.{key}.")
        weighted = [Weighted(name, each, configured[name]) for name, each in reward_model.models.items()]
        return _RewardEstimator(cfg, weighted)
    name = name_of_model(reward_model)
    usual = next(iter(configured.values())) if len(configured) == 1 else configured.get(name, RewardModelSettings())
    settings = RewardModelSettings.check({"weight": usual.weight, "mode": usual.mode, **given}, "reward_model")
    return _RewardEstimator(cfg, [Weighted(name, reward_model, settings)])
