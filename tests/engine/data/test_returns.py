import numpy as np
import pytest

from engine import discounted_returns, gae, trace_continues
from engine.config.schedules import value_at
from engine.data.columns import Columns, select
from engine.data.moments import RunningMoments
from engine.data.returns import discount_of
from engine.replay.windows import fold_windows, sliding_windows

# Seven rows at gamma 0.9: row 2 terminates, row 4 is truncated, and the fragment is cut after row 6.
ROWS = Columns(
    reward=np.float32([1, 2, 4, 1, 2, 1, 2]),
    terminated=np.arange(7) == 2,
    truncated=np.arange(7) == 4,
    cut=np.arange(7) == 6,
    discount=discount_of(np.arange(7) == 2, 0.9),
    next_obs=np.float32([2, 3, 9, 1, 5, 3, 4]),  # each stands for its own value
)
TRACE = (ROWS.reward, ROWS.discount, trace_continues(ROWS), [1, 2, 3, 2, 1, 2, 3], ROWS.next_obs)
THREE_STEP_TARGETS = [6.04, 5.6, 4, 6.85, 6.5, 6.04, 5.6]


def close(values):
    return pytest.approx(values, abs=1e-5)


def folded(n):
    return fold_windows(sliding_windows(select(ROWS, np.s_[:, None]), n, starts=7), 0.9)


def test_n_step_vectors():
    two, three = folded(2), folded(3)
    assert two.reward == close([2.8, 5.6, 4, 2.8, 2, 2.8, 2])
    assert two.discount == close([0.81, 0, 0, 0.81, 0.9, 0.81, 0.9])
    assert two.reward + two.discount * two.next_obs == close([5.23, 5.6, 4, 6.85, 6.5, 6.04, 5.6])
    assert three.reward + three.discount * three.next_obs == close(THREE_STEP_TARGETS)


def test_gae_vectors():
    assert gae(*TRACE, 0)[0] == close([1.8, 2.7, 1, -0.1, 5.5, 1.7, 2.6])
    assert gae(*TRACE, 0.8)[0] == close([4.2624, 3.42, 1, 3.86, 5.5, 3.572, 2.6])
    assert gae(*TRACE, 1)[1] == close(THREE_STEP_TARGETS)


def test_returns_stop_at_every_kind_of_end():
    assert discounted_returns(*TRACE[:3]) == close([6.04, 5.6, 4, 2.8, 2, 2.8, 2])


def test_columns_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"\[rows\]"):
        gae(*TRACE[:4], ROWS.next_obs[:, None], 0.9)


@pytest.mark.parametrize(("step", "value"), [(0, 1e-3), (10, 1e-3), (35, 7.5e-4), (110, 0), (999, 0)])
def test_a_schedule_is_linear_and_flat_past_its_ends(step, value):
    assert value_at([[10, 1e-3], [110, 0]], step) == pytest.approx(value)


def test_running_moments_do_not_depend_on_the_batching():
    moments = RunningMoments()
    for rows in ([1], [], [2, 3]):
        moments.update(np.array(rows))
    assert (moments.count, moments.mean, moments.variance) == (3, close(2), close(2 / 3))
