"""Statistics over a few seeds on several environments, with stratified bootstrap intervals (Agarwal et al. 2021).

A method's scores are one array for each environment, whose last axis is the runs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 2_000
_BATCH = 100  # resamples in memory at once

Scores = Sequence[np.ndarray]


class Estimate(NamedTuple):
    value: np.ndarray
    low: np.ndarray  # of its 95% interval
    high: np.ndarray


def interquartile_mean(scores: Scores, resamples: int = RESAMPLES) -> Estimate:
    """The mean of all runs but the best and the worst quarter, each rounded down to whole runs."""
    return _bootstrapped(lambda drawn: stats.trim_mean(np.concatenate(drawn, -1), 0.25, axis=-1), scores, resamples)


def performance_profile(scores: Scores, thresholds: np.ndarray, resamples: int = RESAMPLES) -> Estimate:
    """For each threshold, the share of runs that score above it."""
    above = [np.less.outer(thresholds, runs).astype(float) for runs in scores]
    return _bootstrapped(lambda drawn: np.concatenate(drawn, -1).mean(-1), above, resamples)


def probability_of_improvement(scores: Scores, others: Scores, resamples: int = RESAMPLES) -> Estimate:
    """That a run beats one of the others' on a random environment. A tie counts as half."""

    def probability(drawn: Scores) -> np.ndarray:
        pairs = zip(drawn[: len(scores)], drawn[len(scores) :], strict=True)
        margins = [np.sign(own[..., :, None] - other[..., None, :]).mean((-2, -1)) for own, other in pairs]
        return (np.mean(margins, axis=0) + 1) / 2

    return _bootstrapped(probability, [*scores, *others], resamples)


def _bootstrapped(statistic: Callable[[Scores], np.ndarray], scores: Scores, resamples: int) -> Estimate:
    """Each array's runs are drawn again apart from the others'. With a single run in one, the interval is NaN."""
    value = np.asarray(statistic(scores))
    if min(runs.shape[-1] for runs in scores) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    found = stats.bootstrap(
        scores,
        lambda *drawn, axis: statistic(drawn),  # SciPy always puts the runs last
        n_resamples=resamples,
        batch=_BATCH,
        axis=-1,
        method="percentile",
        rng=0,
    )
    return Estimate(value, *found.confidence_interval)
