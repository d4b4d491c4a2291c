"""Holding a learned reward against the true one, to find out whether the agent is exploiting it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from engine.data.batch import to_arrays
from engine.data.columns import Columns, merge_axes, take
from engine.data.layouts import valid_of
from engine.data.transfers import to_host
from engine.notices import log
from engine.runner.context import Context
from middleware.reward_models.samples import EvenSample

_PERIODS, _FEWEST_STEPS, _FEWEST_EPISODES = 20, 1_000, 10
_ROWS = 256  # that stand for a period
_ERRORS = 3  # standard errors, beyond which a change is not chance
_OF_EXCHANGERS = {"restarted", "stream", "streams"}

Estimate = Callable[[Columns], np.ndarray]


def correlation(one: np.ndarray, other: np.ndarray) -> float | None:
    """None if either is constant."""
    one, other = one.astype(float) - one[0], other.astype(float) - other[0]
    count, sums = len(one), (one.sum(), other.sum())
    spread = (one @ one - sums[0] ** 2 / count) * (other @ other - sums[1] ** 2 / count)
    return (one @ other - sums[0] * sums[1] / count) / math.sqrt(spread) if spread > 0 else None


class _Period(NamedTuple):
    env_step: int  # at its end
    returns: np.ndarray  # the true ones
    length: float  # the mean of its episodes'
    rows: Columns


class RewardAudit:
    """It cuts the run into periods, and keeps a sample of rows from the present one and from the best.

    A learned reward changes as it learns, so the newest model judges both. A period's learned return is the mean
    estimate of its rows times the length of its episodes.
    """

    def __init__(self, env_steps: int) -> None:
        self._steps = max(env_steps // _PERIODS, _FEWEST_STEPS)
        self._start: int | None = None
        self._sample, self._returns, self._length = EvenSample(_ROWS), list[float](), 0.0
        self._best: _Period | None = None
        self._warned: set[str] = set()

    def add(self, ctx: Context, fresh: Columns, models: Mapping[str, Estimate]) -> None:
        if self._start is None:
            self._start = ctx.env_step
        self._sample.add(merge_axes(Columns({name: fresh[name] for name in fresh if name not in _OF_EXCHANGERS})))
        self._returns += ctx.metrics.get("collect/return", ())
        self._length += sum(ctx.metrics.get("collect/length", ()))
        if ctx.env_step - self._start >= self._steps and len(self._returns) >= _FEWEST_EPISODES:
            rows, length = to_host(self._sample.rows()), self._length / len(self._returns)
            if len(valid := np.flatnonzero(valid_of(rows))) > 1:
                self._judge(ctx, _Period(ctx.env_step, np.array(self._returns), length, take(rows, valid)), models)
            self._start, self._sample, self._returns, self._length = ctx.env_step, EvenSample(_ROWS), [], 0.0

    def state_dict(self) -> dict[str, Any]:
        episodes = {"returns": np.array(self._returns), "length": self._length}
        best = self._best and self._best._asdict()
        return {
            "start": self._start,
            "sample": self._sample.state_dict(),
            "best": best,
            "warned": sorted(self._warned),
            **episodes,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sample.load_state_dict(state["sample"])
        self._start, self._returns, self._length = state["start"], state["returns"].tolist(), state["length"]
        self._warned = set(state["warned"])
        self._best = state["best"] and _Period(**{**state["best"], "rows": to_arrays(state["best"]["rows"])})

    def _judge(self, ctx: Context, now: _Period, models: Mapping[str, Estimate]) -> None:
        best = self._best
        for name, estimate in models.items():
            learned = estimate(now.rows) * now.length
            ctx.log(f"reward/{name}/return", learned.mean())
            if best is None or not _is_higher(best.returns, now.returns):
                continue
            if _is_higher(learned, before := estimate(best.rows) * best.length) and name not in self._warned:
                self._warned.add(name)
                log.warning(
                    f"The agent may be exploiting the reward model {name}. Since step {best.env_step:,}, its learned "
                    f"return has climbed from {before.mean():.4g} to {learned.mean():.4g}, while its true return has "
                    f"fallen from {best.returns.mean():.4g} to {now.returns.mean():.4g}. Unless you are teaching it "
                    "something else, give the model more labels or demonstrations, or use the run's best weights."
                )
        if best is None or now.returns.mean() >= best.returns.mean():
            self._best = now


def _is_higher(one: np.ndarray, other: np.ndarray) -> bool:
    error = math.sqrt(one.var(ddof=1) / len(one) + other.var(ddof=1) / len(other))
    return bool(one.mean() - other.mean() > _ERRORS * error)
