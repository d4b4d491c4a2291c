"""The diagnostics' maths, on numbers worked by hand."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from engine import Columns, ReplayBuffer
from middleware.monitor.diagnostics.cadence import Cadence
from middleware.monitor.diagnostics.dormant import DormantUnits, dormant_in
from middleware.monitor.diagnostics.probe import clip_fraction, continuous_figures
from middleware.monitor.diagnostics.recent import in_replay, predicted_and_realised, spread_over, stretches_from
from policies.networks.bounded import Deterministic, SquashedGaussian
from policies.networks.distributions import Gaussian
from tests.helpers import episode, fragment, joined


@pytest.mark.parametrize(
    ("has_cheap_steps", "updates_per_step", "last", "thousands"),
    [
        (False, 0.1, 30, [1, 3, 5, 7, 10, 13, 17, 23, 30]),
        (False, 2, 30, [1, 3, 5, 7, 10, 13, 17, 22, 27]),
        (True, 0.1, 30, [1, 11, 21]),
        (True, 0.001, 300, [1, 101, 201]),
    ],
)
def test_the_gaps_between_measurements_grow(has_cheap_steps, updates_per_step, last, thousands):
    cadence, due = Cadence(has_cheap_steps), []
    for step in range(0, 1_000 * last + 1, 1_000):
        if cadence.is_due(step, update := round(step * updates_per_step)):
            cadence.note(step, update)
            due.append(step // 1_000)
    assert due == thousands


def test_a_unit_is_dormant_beside_the_others_of_its_layer():
    # The mean sizes are 0, 0.02, 0.03 and 3.95, whose mean is 1.
    features = torch.tensor([[0, 0.04, 0.03, -3.95], [0, 0, -0.03, 3.95]])
    assert dormant_in(features).tolist() == [True, True, False, False]
    assert dormant_in(torch.zeros(2, 2)).all()
    channels = torch.stack([torch.zeros(2, 3, 3), torch.eye(3).expand(2, 3, 3)], dim=1)
    assert dormant_in(channels).tolist() == [True, False]


def test_any_way_of_calling_an_activation_is_seen():
    inputs = torch.tensor([[-1.0, 1.0]])
    with DormantUnits() as units:
        inputs.exp()
        assert units.share() is None
        nn.ReLU()(inputs), inputs.clone().relu_(), torch.tanh(inputs), nn.functional.elu(inputs)
    assert units.share() == 2 / 8


def test_the_clip_fraction_counts_both_sides():
    ratios = torch.tensor([0.7, 0.9, 1.0, 1.1, 1.3])
    assert clip_fraction(ratios.log() - 2, torch.full((5,), -2.0), torch.tensor(0.2)) == pytest.approx(0.4)


def test_continuous_figures_are_relative_to_the_range():
    box = spaces.Box(0, 4, (1,))

    def figures(kind, rows, space=box):
        return {name: float(each) for name, each in continuous_figures(kind(torch.tensor(rows), space), space)}

    gaussian = [[2, 0.0], [3.9, 0], [5, 0], [0, 0]]
    assert figures(Gaussian, gaussian) == pytest.approx({"saturated_actions": 0.5, "action_std": 0.5})
    assert figures(Gaussian, gaussian, spaces.Box(-np.inf, np.inf, (1,))) == pytest.approx({"action_std": 1})
    squashed = figures(SquashedGaussian, [[0, 0.0], [20, 0]])
    assert squashed == pytest.approx({"saturated_actions": 0.5, "action_std": math.tanh(1) / 2})
    assert figures(Deterministic, [[0.0], [2], [-3], [3]]) == {"saturated_actions": 0.5}


def test_a_stretch_ends_with_termination_and_is_cut_before_any_other_last_row():
    rows = Columns(joined(episode([1, 2], "terminated"), episode([4, 8, 99], "truncated"), episode([6, 99])))
    stretches = stretches_from(Columns(rows, cut=np.zeros(7, bool)), np.arange(7))
    assert stretches.reward.tolist() == [2, 2, 8, 8, 0, 6, 0]
    assert stretches.discount.tolist() == [0, 0, 0.25, 0.5, 1, 0.5, 1]
    assert stretches.end.tolist() == [1, 1, 4, 4, 4, 6, 6]


def test_a_time_limit_lowers_neither_the_realised_return_nor_the_prediction():
    rows = Columns(episode([1, 1, 1], "truncated"), cut=np.zeros(3, bool))  # to go on is worth 2
    wrong = np.full(3, 50.0)
    assert predicted_and_realised(stretches_from(rows, np.arange(3)), wrong, wrong) == (50, 2)
    assert predicted_and_realised(stretches_from(rows, np.array([2])), wrong[:1], wrong[:1]) is None


def test_the_latest_rows_of_replay_are_in_order_though_it_has_wrapped():
    buffer_ = ReplayBuffer(6)
    first, second = episode([1, 2, 3, 4]), joined(episode([5, 6], "terminated"), episode([7, 8], start=10))
    buffer_.push(fragment(first, second))
    recent = in_replay(buffer_)
    assert recent.narrow.reward.tolist() == [2, 3, 4, 6, 7, 8]
    assert recent.narrow.cut.tolist() == [False, False, True, True, False, True]
    assert recent.read(np.array([0, 5])).obs.tolist() == [[1], [11]]


def test_rows_are_spread_over_the_steps_of_a_fragment_and_over_its_environments():
    rows = spread_over(128 * 32, 128)
    assert len({*rows % 32}) > 24
    assert len({*rows // 512}) == 8
    assert spread_over(3, 128).tolist() == [0, 1, 2]
