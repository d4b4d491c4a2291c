"""Presets that learn give no finding, also where their entropy ends low or their actions end at the bounds."""

import pytest

from tests.learning.checks import SEEDS, train

pytestmark = pytest.mark.learning


@pytest.mark.parametrize(
    "preset",
    [
        "ppo-cartpole",
        "dqn-cartpole",
        "a2c",
        "pqn",
        "sac-pendulum",
        "td3-pendulum",
        "dqn-her-bitflip",
        "ppo-gsde",
        "ppo-rnd-lock",
    ],
)
def test_a_healthy_preset_stays_quiet(preset):
    assert train(preset, SEEDS[0]).findings == {}
