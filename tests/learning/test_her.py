from functools import cache, partial

import pytest

from tests.learning.checks import check, train

pytestmark = pytest.mark.learning


@cache  # two checks share an ablation
def success(bits, relabelling, seed):
    return train("dqn-her-bitflip", seed, f"env.kwargs.bits={bits}", relabelling).eval_success


@pytest.mark.parametrize(
    ("strategy", "bits", "threshold"), [("future", 15, 0.8), ("final", 12, 0.5), ("episode", 12, 0.5)]
)
def test_relabelling_learns_from_goals_that_were_missed(strategy, bits, threshold):
    relabelled, as_played = partial(success, bits, f"her.strategy={strategy}"), partial(success, bits, "her.copies=0")
    check(relabelled, lambda value: value >= threshold, ablation=as_played)
