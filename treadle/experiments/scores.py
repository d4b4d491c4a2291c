"""Each run's final score, and the scale on which scores from different environments can be pooled."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

from engine.config.documents import read_mapping
from engine.errors import ConfigError, did_you_mean
from treadle.experiments.groups import Study
from treadle.experiments.metrics import RETURN, final_value, series

FinalScores = dict[str, dict[str, list[float | None]]]  # by environment and method; None for a run with no end
Scales = Mapping[str, tuple[float, float]]  # by environment, the scores that count as 0 and as 1


def final_scores(study: Study, metric: str = RETURN) -> FinalScores:
    return {
        env: {method: [final_value(run_dir, metric) for run_dir in runs] for method, runs in methods.items()}
        for env, methods in study.items()
    }


def mean_and_deviation(scores: Sequence[float | None]) -> tuple[float | None, float | None]:
    """The mean of the runs that happened to finish would flatter, so one that has not leaves none."""
    known = [score for score in scores if score is not None]
    if len(known) < len(scores):
        return None, None
    return fmean(known), stdev(known) if len(known) > 1 else None


def scales_seen(study: Study, metric: str = RETURN) -> Scales:
    """The lowest and the highest value that any run logged on each environment."""
    values = {
        env: [value for runs in methods.values() for run_dir in runs for value in series(run_dir, metric).values()]
        for env, methods in study.items()
    }
    return {env: (min(seen), max(seen)) for env, seen in values.items()}


def read_scales(path: Path, envs: Collection[str]) -> Scales:
    """From lines such as `CartPole-v1: [22, 500]`. The file may list other environments too."""
    given = {str(env): pair for env, pair in read_mapping(path).items()}
    scales = {}
    for env in envs:
        if env not in given:
            raise ConfigError(f"{path} has no scores for {env}.{did_you_mean(env, given)} Add `{env}: [LOW, HIGH]`.")
        pair = given[env]
        is_pair = isinstance(pair, list) and len(pair) == 2 and all(type(each) in (int, float) for each in pair)
        if not (is_pair and -math.inf < pair[0] < pair[1] < math.inf):
            raise ConfigError(f"In {path}: {env} should be [LOW, HIGH], two numbers with the lower first (got {pair}).")
        scales[env] = (pair[0], pair[1])
    return scales
