"""The rules that turn logged rows into findings."""

import pytest

from middleware.monitor.diagnostics.findings import Run, findings_in, is_stuck
from treadle import load_config

RISING, FLAT = [20, 100, 400, 500], [20, 9, 10, 9]


def found(columns, preset="ppo", steps=2_000, **facts):
    """`columns` has a list for each name, or one number for every row."""
    rows = [
        {name: each[index] if isinstance(each, list) else each for name, each in columns.items()}
        | {"env_step": steps * (index + 1), "train_iter": 1}
        for index in range(4)
    ]
    return findings_in(Run(rows, load_config(preset).policy, **facts))


def rewards(low, high):
    return {"diagnostics/reward_min": low, "diagnostics/reward_max": high}


@pytest.mark.parametrize(
    ("returns", "stuck"),
    [
        (RISING, False),
        (FLAT, True),
        ([20, 500, 30, 30], True),
        ([0, 9, -9, 9], True),
        ([0, 1, 1, 1], False),
        ([9, 9], False),
    ],
)
def test_a_run_is_stuck_unless_it_keeps_a_gain_beyond_its_noise(returns, stuck):
    assert is_stuck(returns) == stuck


@pytest.mark.parametrize(
    ("figure", "level", "name"),
    [
        ("entropy_share", 0.001, "collapsed_entropy"),
        ("action_std", 0.001, "collapsed_entropy"),
        ("saturated_actions", 1, "saturated_actions"),
    ],
)
def test_certainty_is_a_fault_only_if_it_lasts_and_nothing_was_learned(figure, level, name):
    key = f"diagnostics/{figure}"
    assert list(found({key: level, "collect/return": FLAT})) == [name]
    assert not found({key: level, "collect/return": RISING})
    assert not found({key: [0.5, 0.5, level, level], "collect/return": FLAT})
    assert not found({key: level, "collect/return": FLAT}, starts_trained=True)


def test_a_zero_sum_game_has_no_return_to_improve():
    own = {f"{name}/x": value for name, value in {**rewards(-1, 1), "diagnostics/entropy_share": 0}.items()}
    assert not found({**own, "collect/return": 0}, name="x")
    assert (
        "agents.policies.x.learn.entropy_weight"
        in found({**own, "collect/return": FLAT}, name="x")["collapsed_entropy/x"]
    )


def test_the_advice_is_the_algorithms_own():
    message = found({"diagnostics/action_std": 0, "collect/return": FLAT}, "sac")["collapsed_entropy"]
    assert message.endswith("Try raising policy.learn.target_entropy, or lowering policy.learn.learning_rate.")


def test_values_explode_at_ten_times_what_the_rewards_allow():
    # Rewards of 2 at a discount of 0.99 allow 200.
    assert not found({**rewards(-2, 1), "diagnostics/largest_value": 1_990})
    assert "about 200" in found({**rewards(-2, 1), "diagnostics/largest_value": 2_010})["exploding_values"]
    assert "exploding_values" in found({**rewards(-2, 1), "train/q": None})
    assert not found({**rewards(-2, 1), "diagnostics/largest_value": [1e9, 1e9, 1e9, 1]})
    assert not found({**rewards(-2, 1), "diagnostics/largest_value": 9_000, "collect/return": [0, 0, 10_000, 0]})


def test_a_large_value_loss_matters_only_in_a_shared_trunk():
    assert list(found({"train/value_loss": 100}, shares_trunk=True)) == ["swamped_trunk"]
    assert not found({"train/value_loss": 100})
    assert not found({"train/value_loss": [100, 100, 1, 1]}, shares_trunk=True)


def test_no_reward_means_that_nothing_told_one_step_from_another():
    assert list(found({**rewards(0, 0), "collect/return": 0})) == ["no_reward"]
    assert list(found({**rewards(-1, -1), "collect/return": -200})) == ["no_reward"]
    assert not found({**rewards(0, 0), "collect/return": [0, 0.01, 0, 0]})
    assert not found({**rewards(-1, -1), "collect/return": [-200, -199, -200, -200]})
    assert not found({**rewards(1, 1), "collect/return": 500})
    assert not found({**rewards(-1, 0), "collect/return": -50}), "relabelled goals pay"
    assert not found({**rewards(0, 0), "collect/return": 0}, steps=100), "too short to say"
    assert not found(rewards(0, 0), collects=False), "a dataset needs no rewards"
