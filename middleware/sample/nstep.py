"""N-step returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from engine.config.schema import setting
from engine.data.batch import to_tensors
from engine.data.columns import Columns, map_columns, row_count, select
from engine.data.layouts import swap_axes, valid_of
from engine.data.returns import discount_of
from engine.data.transfers import batch_in_one_place, copied, device_of, indexable, opened, to_host
from engine.errors import WiringError
from engine.replay.windows import SUMMED, fold_sequences, fold_windows, sliding_windows
from engine.runner.context import Context, set_lazy
from engine.runner.declaration import Middleware
from engine.runner.marks import ANY_DATA, Mark
from engine.runner.pipeline import Slot
from engine.runner.roles import Role
from engine.runner.stage import stage
from middleware import flow

_ON_HOST = SUMMED | {"restarted", "stream", "streams"}


class _NStep:
    def __init__(self, cfg: Mapping[str, Any]) -> None:
        self._n, self._gamma = setting(cfg, "policy.nstep"), setting(cfg, "policy.discount_factor")
        self._in_sequences = setting(cfg, "policy.sequence", None) is not None
        self._field: str | None = None
        # The last n - 1 steps, whose windows reach into the next fragment, by the first stream that they hold.
        self._waiting: dict[int, Columns] = {}

    def on_wired(self, slot: Slot) -> None:
        self._field = slot.writes[0] if slot.writes else None

    def __call__(self, ctx: Context) -> None:
        name, batch = flow.enhanced_now(ctx, self._field)
        if batch is None:
            return
        columns = opened(batch)
        if device_of(columns) is not None:  # replay leaves these on the host, but a fragment's have to cross
            columns.update(to_host({key: columns[key] for key in columns.keys() & _ON_HOST}))
        if "value_gamma" in columns:
            raise WiringError(f"ctx.{name} is already folded over n steps. Use nstep_reward_enhancer in one place.")
        columns["valid"] = valid_of(columns)
        if "discount" not in columns:
            columns["discount"] = discount_of(columns["terminated"], self._gamma)
        fold = {"train_data": self._fold_batch, "trajectories": self._fold_fragment, "episodes": self._fold_episodes}
        if (folded := fold[name](columns)) is None:
            setattr(ctx, name, None)
        else:
            set_lazy(ctx, name, folded, batch_in_one_place)

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": {first: map_columns(np.copy, to_host(steps)) for first, steps in self._waiting.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = {first: map_columns(np.copy, steps) for first, steps in state["waiting"].items()}

    def _fold_batch(self, windows: Columns) -> Columns:
        if self._in_sequences and windows["reward"].ndim == 2:
            return fold_sequences(windows, self._n, self._gamma)
        if windows["reward"].ndim == 1:
            windows = select(windows, np.s_[:, None])
        if windows["reward"].shape[1] != self._n:
            raise WiringError(
                f"nstep_reward_enhancer needs ctx.train_data in windows of policy.nstep={self._n} rows, and got "
                f"{windows['reward'].shape[1]}. Put it after replay_sampler or her_data_enhancer, with the same cfg."
            )
        return fold_windows(windows, self._gamma)

    def _fold_fragment(self, fragment: Columns) -> Columns | None:
        first = flow.first_stream(fragment)
        if (waiting := self._waiting.get(first)) is not None:
            if "restarted" in fragment:
                waiting["truncated"][-1:] |= fragment["restarted"][0]
                waiting.setdefault("restarted", np.zeros_like(waiting["truncated"]))
            fragment = map_columns(_joined, waiting, fragment)
        complete = max(row_count(fragment) - (self._n - 1), 0)
        self._waiting[first] = map_columns(lambda column: copied(column[complete:]), fragment)
        return self._fold_steps(fragment, complete) if complete else None

    def _fold_episodes(self, episodes: Columns) -> Columns:
        fragment = swap_axes(episodes)
        return swap_axes(self._fold_steps(fragment, row_count(fragment)))

    def _fold_steps(self, fragment: Columns, steps: int) -> Columns:
        rows = fold_windows(sliding_windows(fragment, self._n, steps), self._gamma)
        return map_columns(lambda column: column.reshape(steps, -1, *column.shape[1:]), rows)


def _joined(earlier: Any, later: Any) -> Any:
    """Where the later rows lie, and in their dtype. Those of a resumed run are on the host."""
    if isinstance(later, np.ndarray):
        return np.concatenate([earlier, later])
    return torch.cat([indexable(to_tensors(earlier)).to(later.device), indexable(later)]).view(later.dtype)


@stage(roles=[Role.LEARNER, Role.COLLECTOR], reads=[ANY_DATA], writes=[ANY_DATA], adds=Mark.FOLDED)
def nstep_reward_enhancer(cfg: Mapping[str, Any]) -> Middleware:
    """Fold each row with up to `policy.nstep - 1` later ones: `ctx.train_data` after a sampler, else fresh data.

    `reward` and `discount` then span the window, and `next_obs` and the flags are those of its end. It adds
    `nstep_reward` (the n rewards, zero past the episode's end) and `value_gamma` (gamma to the window's real length).
    In sequences (`policy.sequence`), `next_obs` and the flags stay, and `span` is that length.
    """
    return _NStep(cfg)
