"""Segments, teachers, queries and the schedule, on numbers that are known."""

import math

import numpy as np
import pytest

from engine.data.batch import to_arrays
from engine.data.columns import Columns, select
from middleware.reward_models.preferences.model import most_disputed
from middleware.reward_models.preferences.schedule import Rounds
from middleware.reward_models.preferences.segments import SegmentCutter
from middleware.reward_models.preferences.teachers import scripted
from middleware.reward_models.settings import PreferenceSettings
from tests.helpers import episode, fragment, joined


@pytest.mark.parametrize("steps", [1, 2, 5, 99])
def test_segments_stay_within_episodes_however_the_fragments_fall(steps):
    first = joined(episode(range(1, 8), "truncated"), episode([8, 9], "truncated"), episode([10, 11, 12, 13]))
    second = joined(episode(range(21, 26), "terminated"), episode(range(26, 32), "truncated"), episode([32, 33]))
    whole, cutter, segments = to_arrays(fragment(first, second)), SegmentCutter(3), []
    for start in range(0, 13, steps):
        segments += cutter.cut(select(whole, slice(start, start + steps)))
        cutter, state = SegmentCutter(3), cutter.state_dict()
        cutter.load_state_dict(state)
    # Step 7 is what a time limit left over, and 13, 32 and 33 are still to be finished.
    expected = [[1, 2, 3], [4, 5, 6], [8, 9], [10, 11, 12], [21, 22, 23], [24, 25], [26, 27, 28], [29, 30, 31]]
    assert sorted(segment.reward.tolist() for segment in segments) == expected


def test_a_segment_does_not_join_steps_from_before_and_after_a_restart():
    cutter = SegmentCutter(3)
    cutter.cut(to_arrays(fragment(episode([1, 2]))))
    (segment,) = cutter.cut(to_arrays(fragment(episode([3, 4, 5], restarted=np.arange(3) == 0))))
    assert segment.reward.tolist() == [3, 4, 5]


def asked(left, right, times=1, **flaws):
    rng, pair = np.random.default_rng(0), [Columns(reward=np.float32(each)) for each in (left, right)]
    answers = [scripted(*pair, rng, **flaws) for _ in range(times)]
    return answers[0] if times == 1 else answers.count("right") / times


def test_the_scripted_teacher():
    assert [asked([3, 0], [0, 2]), asked([0, 2], [3, 0]), asked([1, 2], [3])] == ["left", "right", "equal"]
    assert [asked([3, 0], [0, 2], tie_within=limit) for limit in (0.9, 1)] == ["left", "equal"]
    assert [asked([3, 0], [0, 2], skip_below=limit) for limit in (3, 3.1)] == ["left", "skip"]
    assert [asked([3, 0], [0, 2], discount_factor=gamma) for gamma in (0.7, 0.6)] == ["left", "right"]


def test_its_mistakes_come_at_their_rates():
    assert asked([0], [1], 4000, mistakes=0.1) == pytest.approx(0.9, abs=0.02)
    assert asked([0], [0.5], 4000, rationality=2 * math.log(3)) == pytest.approx(0.75, abs=0.02)


def test_queries_are_the_pairs_whose_outcome_is_disputed_and_not_those_whose_margin_is():
    returns = np.array([[0, 0], [50, 90], [1, -1], [0.2, -0.2]])
    pairs = np.array([[0, 1], [0, 3], [2, 0]])
    assert most_disputed(returns, pairs, 2).tolist() == [[2, 0], [0, 3]]


def asked_by(rounds, *steps):
    return [rounds.pairs_after(rounds.due_by(step)) for step in steps]


def test_by_default_the_rounds_follow_a_tenth_of_the_run_and_take_half_of_the_rest():
    usual = Rounds.planned(PreferenceSettings(), 20_000)
    assert asked_by(usual, 1999, 2000, 2449, 2450, 10_549, 10_550, 20_000) == [0, 10, 10, 20, 190, 200, 200]
    own = PreferenceSettings(labels=7, round_labels=3, exploration_steps=0, round_steps=100)
    assert asked_by(Rounds.planned(own, 20_000), 0, 99, 100, 200) == [3, 3, 6, 7]
    longer = Rounds.planned(PreferenceSettings(labels=300), 40_000, env_step=20_000, asked=200)
    assert asked_by(longer, 20_000, 21_000, 29_000) == [210, 220, 300]
