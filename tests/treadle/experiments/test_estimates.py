import json
import os
import subprocess

import numpy as np
import pytest

from treadle.experiments.estimates import interquartile_mean, performance_profile, probability_of_improvement

RLIABLE = """
import json, sys
import numpy as np
from rliable import library, metrics

np.random.seed(0)
own, other, thresholds = map(np.array, json.load(sys.stdin))
found = [
    library.get_interval_estimates({"": own}, lambda x: np.array([metrics.aggregate_iqm(x)]), reps=5000),
    library.create_performance_profile({"": own}, thresholds, reps=2000),
    library.get_interval_estimates({"": (own, other)}, metrics.probability_of_improvement, reps=1000),
]
print(json.dumps([[np.ravel(each).tolist() for each in (value[""], *interval[""])] for value, interval in found]))
"""


def arrays(*runs):
    return [np.array(each, float) for each in runs]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([[7]], 7),
        ([[0, 4]], 2),
        ([[60.5, 74.5, 234.5]], 369.5 / 3),  # a quarter of three runs is none
        ([[100, 1], [3, -50]], 2),
        ([[0, 1, 2], [3, 14, 50]], 5),
    ],
)
def test_the_interquartile_mean_by_hand(scores, expected):
    assert interquartile_mean(arrays(*scores)).value == pytest.approx(expected)


def test_runs_are_drawn_again_within_their_environment():
    """Pooled, a resample could hold only zeros or only tens."""
    assert interquartile_mean(arrays([0, 0], [10, 10])) == (5, 5, 5)
    assert interquartile_mean(arrays([0, 10], [0, 10])) == (5, 0, 10)


def test_a_profile_counts_the_runs_that_are_strictly_above():
    value, low, high = performance_profile(arrays([0, 1], [1, 2]), np.array([-1, 0, 1, 2]))
    assert value.tolist() == [1, 0.75, 0.25, 0]
    assert (low.tolist(), high.tolist()) == ([1, 0.5, 0, 0], [1, 1, 0.5, 0])


def test_the_probability_of_improvement_by_hand():
    own, others = arrays([1, 3], [5, 5]), arrays([0, 1, 2], [9, 9, 4])
    expected = ((1 + 0.5 + 3) / 6 + 2 / 6) / 2
    assert probability_of_improvement(own, others).value == pytest.approx(expected)
    assert probability_of_improvement(others, own).value == pytest.approx(1 - expected)


def test_one_seed_has_no_interval():
    value, low, high = interquartile_mean(arrays([1], [3]))
    assert (value, np.isnan(low), np.isnan(high)) == (2, True, True)


@pytest.mark.skipif("RLIABLE_PYTHON" not in os.environ, reason="make test-against-rliable installs rliable")
@pytest.mark.parametrize(("seeds", "envs"), [(5, 3), (7, 10)])
def test_the_figures_are_rliables(seeds, envs):
    """The estimates agree to rounding. The intervals rest on other draws, and agree to a tenth of their width."""
    rng = np.random.default_rng(0)
    own, other = (rng.lognormal(size=(2, seeds, envs)) + 2 * np.arange(envs)).round(1)  # with ties
    thresholds = np.quantile(own, [0.2, 0.5, 0.8], method="nearest")
    given = json.dumps([each.tolist() for each in (own, other, thresholds)])
    printed = subprocess.check_output([os.environ["RLIABLE_PYTHON"], "-c", RLIABLE], input=given, text=True)
    ours = [
        interquartile_mean(list(own.T)),
        performance_profile(list(own.T), thresholds),
        probability_of_improvement(list(own.T), list(other.T)),
    ]
    one_run = [0, 1 / own.size, 0]  # a profile moves in such steps
    for found, (value, low, high), step in zip(ours, json.loads(printed), one_run, strict=True):
        assert np.ravel(found.value) == pytest.approx(value, abs=1e-12)
        margin = np.maximum(np.subtract(high, low) / 10, step) + 1e-12
        assert (abs(np.ravel(found.low) - low) <= margin).all()
        assert (abs(np.ravel(found.high) - high) <= margin).all()
