"""`--aggregate`: what a study says about its methods over all of its environments."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from engine.errors import ConfigError
from engine.notices import log
from treadle.experiments.estimates import (
    Estimate,
    Scores,
    interquartile_mean,
    performance_profile,
    probability_of_improvement,
)
from treadle.experiments.groups import Study, methods_in
from treadle.experiments.labels import printable
from treadle.experiments.metrics import RETURN
from treadle.experiments.scores import FinalScores, Scales, final_scores, scales_seen

_MOST_METHODS_IN_ALL_PAIRS = 5  # with more, only the best is held against the others
_THRESHOLDS = 201
_FEW_SEEDS = 5


class Aggregate(NamedTuple):
    means: dict[str, Estimate]  # interquartile
    thresholds: np.ndarray
    profiles: dict[str, Estimate]
    improvements: dict[tuple[str, str], Estimate]  # of the first method over the second
    runs: dict[str, int]  # of each method, on each environment
    scale: str  # how scores were normalised, as a sentence


def aggregate(study: Study, metric: str = RETURN, scales: Scales | None = None) -> Aggregate:
    raw = final_scores(study, metric)
    _check_is_whole(study, raw, metric)
    scores = _normalized(raw, scales or scales_seen(study, metric))
    runs = {method: len(each[0]) for method, each in scores.items()}
    if (fewest := min(runs.values())) < _FEW_SEEDS:
        log.warning(f"With {fewest} of the {_FEW_SEEDS} or more seeds that they need, the intervals are too narrow.")
    means = {method: interquartile_mean(each) for method, each in scores.items()}
    pooled = np.concatenate([runs for each in scores.values() for runs in each])
    thresholds = np.linspace(min(pooled.min(), 0), max(pooled.max(), 1), _THRESHOLDS)
    ranked = sorted(means, key=lambda method: -means[method].value)
    pairs = [pair for pair in combinations(ranked, 2) if len(ranked) <= _MOST_METHODS_IN_ALL_PAIRS or ranked[0] in pair]
    ends = "reference scores" if scales else "lowest and highest values logged"
    return Aggregate(
        means,
        thresholds,
        {method: performance_profile(each, thresholds) for method, each in scores.items()},
        {(one, other): probability_of_improvement(scores[one], scores[other]) for one, other in pairs},
        runs,
        f"On each of {len(study)} environments, the {ends} count as 0 and 1.",
    )


def _normalized(raw: FinalScores, scales: Scales) -> dict[str, Scores]:
    """Where every value was the same, all runs score 0."""
    return {
        method: [
            (np.array(raw[env][method], float) - low) / (high - low or 1) for env in raw for low, high in [scales[env]]
        ]
        for method in methods_in(raw)
    }


def _check_is_whole(study: Study, raw: FinalScores, metric: str) -> None:
    """Leaving out a run or an environment would flatter a method, and more runs on one would weigh it more."""
    for method in methods_in(study):
        counts = {env: len(methods.get(method, ())) for env, methods in study.items()}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{count} on {env}" for env, count in counts.items())
            raise ConfigError(
                printable(f"--aggregate needs as many runs of a method on each environment, and {method} has {listed}.")
                + " Add the missing runs, or name fewer folders."
            )
        for env, methods in study.items():
            for run_dir, score in zip(methods[method], raw[env][method], strict=True):
                if score is None:
                    raise ConfigError(
                        f"--aggregate needs each run's final {metric}, and {run_dir} has none: it has failed, or has "
                        "not reached its end. Finish it, or leave its method out."
                    )
