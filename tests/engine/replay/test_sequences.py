"""Replay that is cut into overlapping sequences."""

from collections import Counter

import numpy as np
import pytest

from engine import ConfigError, ReplayBuffer
from engine.replay.sequences import Sequences
from tests.helpers import episode, fragment, joined


def cut(size, sequences, prioritized=False):
    buffer_ = ReplayBuffer(size)
    buffer_.cut_into(sequences)
    if prioritized:
        buffer_.prioritize(1)
    return buffer_


def shares(buffer_, count=4000):
    """How often each sequence is drawn, as its observations with None for padding."""
    batch = buffer_.gather_sequences(buffer_.draw(count, np.random.default_rng(0)))
    drawn = Counter(map(tuple, np.where(batch.valid, batch.obs[..., 0], None)))
    return {sequence: times / count for sequence, times in drawn.items()}


@pytest.mark.parametrize("prioritized", [False, True])
def test_sequences_overlap_are_equally_likely_and_keep_to_their_episode_and_environment(prioritized):
    buffer_ = cut(40, Sequences(length=3, stride=2, burn_in=1, lookahead=1), prioritized)
    first = joined(episode([0] * 5, "terminated"), episode([0], start=10))
    buffer_.push(fragment(first, episode([0] * 6, start=20)))
    _ = None
    expected = [(_, 0, 1, 2, 3), (1, 2, 3, 4, _), (3, 4, _, _, _), (_, 10, _, _, _)]
    expected += [(_, 20, 21, 22, 23), (21, 22, 23, 24, 25), (23, 24, 25, _, _)]
    assert shares(buffer_) == pytest.approx(dict.fromkeys(expected, 1 / 7), abs=0.02)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("push_size", [1, 4, 8])
def test_a_burn_in_stops_at_the_oldest_stored_row(prioritized, push_size):
    buffer_ = cut(6, Sequences(length=3, stride=3, burn_in=2), prioritized)
    for start in range(0, 8, push_size):
        buffer_.push(episode([0] * push_size, start=start))
    assert shares(buffer_) == pytest.approx({(None, 2, 3, 4, 5): 0.5, (4, 5, 6, 7, None): 0.5}, abs=0.03)
    assert buffer_.gather_sequences(np.array([3])).obs[0, 0] == 2  # so the state that is stored there is the right one


def test_priorities_belong_to_sequences_and_one_that_grows_takes_the_highest_again():
    buffer_, starts = cut(20, Sequences(length=4, stride=2), prioritized=True), np.array([0, 2, 4])
    buffer_.push(episode([0] * 5))
    buffer_.update_priorities(buffer_.gather_sequences(starts).row_id[:, 0], np.array([4, 1, 2]))
    assert buffer_.gather_sequences(starts).weight == pytest.approx(np.repeat([[0.25], [1], [0.5]], 4, 1))
    assert sorted(shares(buffer_).values()) == pytest.approx([1 / 7, 2 / 7, 4 / 7], abs=0.02)
    buffer_.update_priorities(starts, np.array([1, 2, 4]))
    buffer_.push(episode([0], start=5))
    assert buffer_.gather_sequences(starts).weight[:, 0] == pytest.approx([1, 0.25, 0.25])


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (2, 1, 0)])
def test_rows_that_are_already_stored_are_cut_too(order):
    buffer_ = ReplayBuffer(9)
    steps = (
        lambda: buffer_.cut_into(Sequences(2, 2)),
        lambda: buffer_.prioritize(1),
        lambda: buffer_.push(episode([0] * 3)),
    )
    for index in order:
        steps[index]()
    assert shares(buffer_).keys() == {(0, 1), (2, None)}
    with pytest.raises(ConfigError, match="already cut into other sequences"):
        buffer_.cut_into(Sequences(2, 1))
