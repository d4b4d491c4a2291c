from collections import Counter

import numpy as np
import pytest

from engine import ReplayBuffer, TreadleError
from engine.data.batch import to_arrays
from engine.replay.priorities import PriorityTree
from engine.replay.windows import fold_windows
from tests.helpers import episode, fragment, joined, listed


def filled(size, *pushes):
    buffer_ = ReplayBuffer(size)
    for rows in pushes:
        buffer_.push(rows)
    return buffer_


def by_observation(buffer_, n=3):
    """Each stored row folded over n steps, under its observation."""
    rows = fold_windows(to_arrays(buffer_.sample(500, np.random.default_rng(0), length=n)), gamma=0.5)
    names = ("reward", "next_obs", "terminated", "discount")
    return {obs: tuple(row) for obs, *row in zip(*listed(rows, "obs", *names), strict=True)}


@pytest.mark.parametrize("second_env", [False, True])
def test_windows_stay_inside_their_episode_and_environment(second_env):
    first = joined(episode([1, 2, 4], "terminated"), episode([100, 200], start=10))
    rows = by_observation(filled(100, fragment(first, *[episode([1000] * 5, start=50)] * second_env)))
    assert [rows[obs] for obs in (0, 1, 2)] == [(3, 3, True, 0), (4, 3, True, 0), (4, 3, True, 0)]


def test_a_truncated_window_bootstraps_by_its_real_length():
    rows = by_observation(filled(100, episode([1, 2, 4], "truncated"), episode([100], start=3)))
    assert [rows[obs][3] for obs in (0, 1, 2)] == [0.125, 0.25, 0.5]
    assert [rows[obs][0] + rows[obs][3] * 8 for obs in (0, 1, 2)] == [4, 6, 8]


@pytest.mark.parametrize("push_length", [1, 2, 6])
def test_windows_stop_at_the_write_head(push_length):
    rewards = [1, 2, 4, 8, 16, 32]
    pushes = [episode(rewards[start : start + push_length], start=start) for start in range(0, 6, push_length)]
    assert by_observation(filled(4, *pushes)) == {
        2: (12, 5, False, 0.125),
        3: (24, 6, False, 0.125),
        4: (32, 6, False, 0.25),
        5: (32, 6, False, 0.5),
    }


def test_a_jump_in_observations_ends_a_window_and_keeps_the_true_next_observation():
    rows = by_observation(filled(10, episode([1, 2]), episode([100], start=7)))
    assert rows[0] == (2, 2, False, 0.25)


def test_size_counts_transitions_over_all_environments():
    buffer_ = filled(5, fragment(episode([0] * 9), episode([0] * 9, start=100)))
    assert (len(buffer_), sorted(by_observation(buffer_))) == (5, [6, 7, 8, 107, 108])


def test_uniform_draws_are_even_across_unevenly_filled_environments():
    short = episode([0] * 4, start=100, valid=np.arange(4) < 1)
    drawn = listed(filled(100, fragment(episode([0] * 4), short)).sample(20_000, np.random.default_rng(0)), "obs")
    shares = {obs: count / 20_000 for obs, count in Counter(drawn).items()}
    assert shares == pytest.approx(dict.fromkeys([0, 1, 2, 3, 100], 0.2), abs=0.015)


def test_each_observation_is_stored_once_in_its_own_dtype():
    buffer_ = ReplayBuffer(1000)
    for _ in range(30):
        frames = np.arange(101, dtype=np.uint8).repeat(4096).reshape(101, 64, 64)
        buffer_.push(episode([0] * 100, "truncated", obs=frames[:-1], next_obs=frames[1:]))
    batch = to_arrays(buffer_.sample(2000, np.random.default_rng(0)))
    assert buffer_.nbytes < 1.05 * 1000 * 4096
    assert batch.obs.dtype == np.uint8
    assert (batch.next_obs == batch.obs + 1).all()


def test_what_goes_in_and_comes_out_is_a_copy():
    rows = episode([1])
    buffer_ = filled(4, rows)
    for columns in (rows, to_arrays(buffer_.sample(1, np.random.default_rng(0)))):
        for name in ("obs", "next_obs", "reward"):
            columns[name] += 50
    assert by_observation(buffer_) == {0: (1, 1, False, 0.5)}


def prioritized(size, alpha, priorities):
    buffer_ = ReplayBuffer(size)
    buffer_.prioritize(alpha)
    buffer_.push(episode([0] * len(priorities), priority=np.array(priorities, float)))
    return buffer_


def odds_and_weights(buffer_):
    class EvenlySpaced:
        def random(self, count):
            return (np.arange(count) + 0.5) / count

    obs, weights = listed(buffer_.sample(100_000, EvenlySpaced()), "obs", "weight")
    weight_of, counts = dict(zip(obs, weights, strict=True)), Counter(obs)
    return [counts[row] / 100_000 for row in sorted(counts)], [weight_of[row] for row in sorted(counts)]


@pytest.mark.parametrize(
    ("priorities", "alpha", "odds", "weights"),
    [
        ([1, 4, 16], 0.5, [1 / 7, 2 / 7, 4 / 7], [1, 0.5, 0.25]),
        ([1, 2, 4], 0.6, [0.2078, 0.3149, 0.4773], [1, 0.84675**2.5, 0.71698**2.5]),  # as at beta 0.4, to beta 1
    ],
)
def test_priorities_set_odds_and_weights(priorities, alpha, odds, weights):
    assert odds_and_weights(prioritized(8, alpha, priorities)) == (
        pytest.approx(odds, abs=1e-4),
        pytest.approx(weights, abs=1e-4),
    )


def test_beta_softens_the_weights():
    weights = listed(prioritized(8, 0.6, [1, 2, 4]).sample(200, np.random.default_rng(0), beta=0.4), "weight")
    assert sorted(set(weights), reverse=True) == pytest.approx([1, 0.84675, 0.71698], abs=1e-5)


def test_a_new_row_takes_the_top_priority():
    buffer_ = prioritized(8, 0.5, [1, 4, 16])
    buffer_.push(episode([0], start=3))
    assert odds_and_weights(buffer_)[0] == pytest.approx(np.array([1, 2, 4, 4]) / 11, abs=1e-4)


def test_the_top_of_the_total_is_never_an_empty_slot():
    tree = PriorityTree(8, alpha=0.5)
    tree.set(np.arange(3), np.array([0.1, 0.2, 0.3]))
    assert tree.find(np.array([0.0, 1 - 1e-16, 1.0, 1 + 1e-9])).tolist() == [0, 2, 2, 2]


def test_a_priority_for_an_overwritten_row_is_dropped():
    buffer_ = prioritized(2, 1, [1, 1])
    old = to_arrays(buffer_.sample(50, np.random.default_rng(0)))
    buffer_.push(episode([0], start=2))
    buffer_.update_priorities(old.row_id, np.where(old.obs[:, 0] == 0, 100, -3))
    assert odds_and_weights(buffer_)[0] == pytest.approx([0.75, 0.25], abs=1e-4)


def test_rows_stored_before_prioritizing_start_equal():
    buffer_ = filled(10, fragment(episode([0] * 2), episode([0] * 2, start=5)))
    buffer_.prioritize(0.6)
    assert odds_and_weights(buffer_) == ([0.25] * 4, [1] * 4)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (episode([1], extra=np.ones(1)), "extra"),
        (episode([1], obs=np.ones((1, 2), np.float32)), "obs"),
        (fragment(episode([1]), episode([1])), "1 environments, but got 2"),
        ({"reward": np.ones(1)}, "needs the columns"),
    ],
)
def test_rows_that_do_not_fit_are_refused_and_nothing_is_lost(rows, message):
    buffer_ = filled(4, episode([1]))
    with pytest.raises(TreadleError, match=message):
        buffer_.push(rows)
    assert by_observation(buffer_) == {0: (1, 1, False, 0.5)}
