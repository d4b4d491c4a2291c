import numpy as np
import pytest
import torch

from engine import TreadleError, gae
from policies.losses.vtrace import vtrace
from tests.engine.data.test_returns import THREE_STEP_TARGETS, TRACE, close


def traced(*columns, **settings):
    """Advantages and targets, from reward, discount, continues, value, next_value and ratio."""
    tensors = [torch.as_tensor(column, dtype=torch.float32) for column in columns]
    tensors[2] = tensors[2].bool()
    return [result.tolist() for result in vtrace(*tensors, **settings)]


def test_every_kind_of_end():
    advantage, target = traced(*TRACE, [2, 0.5, 1, 0.5, 2, 0.8, 0.25])
    assert target == close([4.42, 3.8, 4, 4.425, 6.5, 3.828, 3.65])
    assert advantage == close([3.42, 1.8, 1, 2.425, 5.5, 1.828, 0.65])
    assert traced(*TRACE, np.ones(7))[1] == close(THREE_STEP_TARGETS)


@pytest.mark.parametrize(
    ("ratio", "settings", "advantage", "target"),
    [
        ([0.5, 2], {}, [1.25, 1], [3.25, 7]),
        ([1, 1], {}, [2.5, 1], [4.5, 7]),
        ([2, 2], {"rho_clip": 2}, [6, 2], [7, 8]),
        ([2, 2], {"c_clip": 2}, [2.5, 1], [5, 7]),
        ([1, 1], {"trace_lambda": 0}, [2.5, 1], [4, 7]),
    ],
)
def test_each_clip_does_its_own_job(ratio, settings, advantage, target):
    assert traced([1, 2], [0.5, 0.5], [1, 0], [2, 6], [6, 10], ratio, **settings) == [advantage, target]


def test_the_last_step_is_trained_on():
    assert traced([0, 0, 8], [0.5, 0.5, 0], [1, 1, 0], [0] * 3, [0] * 3, [1] * 3)[1] == [2, 4, 8]


@pytest.mark.parametrize("rows", [1, 2, 3, 64, 65, 500])
@pytest.mark.parametrize("end_rate", [0, 0.1])
def test_on_policy_targets_are_those_of_gae_at_any_length(rows, end_rate):
    rng = np.random.default_rng(rows)
    reward, value, next_value = rng.standard_normal((3, rows))
    columns = (reward, np.full(rows, 0.999), rng.random(rows) >= end_rate, value, next_value)
    target = traced(*columns, np.ones(rows), trace_lambda=0.999)[1]
    assert target == pytest.approx(gae(*columns, 0.999)[1], abs=1e-3)


def test_a_column_that_would_broadcast_is_refused():
    with pytest.raises(TreadleError, match=r"'ratio': \[7, 1\]"):
        traced(*TRACE, np.ones((7, 1)))
