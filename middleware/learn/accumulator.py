"""Gathering rollouts of any size into batches of one size."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from engine.config.schema import setting
from engine.data.batch import make_batch, to_arrays
from engine.data.columns import Columns, map_columns, row_count, select
from engine.data.transfers import join_rows, opened, to_host
from engine.errors import ConfigError
from engine.runner.context import Context, peek, replace_unbuilt
from engine.runner.declaration import Middleware
from engine.runner.marks import Mark
from engine.runner.roles import Role
from engine.runner.stage import stage
from middleware.monitor.untrained import HoldsRowsBack


class _Accumulator(HoldsRowsBack):
    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._held: list[Columns] = []

    def __call__(self, ctx: Context) -> None:
        if (batch := peek(ctx, "train_data")) is None:
            return
        self._held.append(opened(batch))
        count = sum(map(row_count, self._held))
        ready = count - count % self._batch_size
        if not ready:
            ctx.train_data = None
            return
        rows = join_rows(self._held)
        rows["cut"][ready - 1 : ready] |= True
        self._held = [select(rows, slice(ready, None))] if ready < count else []
        replace_unbuilt(ctx, "train_data", select(rows, slice(ready)), make_batch)
        self._has_given = True

    def on_finish(self, ctx: Context) -> None:
        if self._held and not self._has_given:
            self.warn_untrained(
                f"the run ended before it had {self._batch_size} rows. "
                "Raise run.env_steps, or lower policy.learn.batch_size."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"held": [map_columns(np.copy, to_host(rows)) for rows in self._held]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._held = [to_arrays(rows) for rows in state["held"]]


@stage(
    roles=[Role.LEARNER],
    reads=["train_data"],
    writes=["train_data"],
    forbids={Mark.REPLAYED: "Those batches are full already, so take it out.", Mark.TRAINED_ON: "Put it before {by}."},
)
def batch_accumulator(cfg: Mapping[str, Any]) -> Middleware:
    """Hold the postprocessor's rows until there are `policy.learn.batch_size`; until then `ctx.train_data` is None.

    It passes on as many full batches as it has, oldest rows first, and marks `cut` where that splits a stream.
    """
    batch_size = setting(cfg, "policy.learn.batch_size")
    if batch_size is None:
        raise ConfigError("batch_accumulator needs a number of rows in policy.learn.batch_size.")
    return _Accumulator(batch_size)
