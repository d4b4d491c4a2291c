"""A tuned preset keeps its promise on every seed."""

import pytest

from tests.learning.checks import SEEDS, train

pytestmark = pytest.mark.learning


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("preset", "figure", "threshold"),
    [
        ("ppo-cartpole", "eval_return", 475),
        ("dqn-cartpole", "eval_return", 475),
        ("dqn-acrobot", "eval_return", -85),
        ("dqn-her-bitflip", "eval_success", 0.9),
        ("ppo-rnd-lock", "eval_success", 1),
        ("sac-pendulum", "eval_return", -170),
        ("td3-pendulum", "eval_return", -170),
        *((f"{name}-pendulum", "eval_return", -170) for name in ("tqc", "crossq", "droq")),
        ("sac-gsde", "eval_return", 90),
        ("ppo-gsde", "eval_return", 90),
        ("sac-her-fetchreach", "eval_success", 0.95),
    ],
)
def test_final_weights(preset, figure, threshold, seed):
    # Pendulum's starting angles alone move a mean of 100 episodes by 9, enough to fail the best policy.
    episodes = ["eval.episodes=1000"] * ("pendulum" in preset)
    value = getattr(train(preset, seed, *episodes), figure)
    print(f"{figure}: {value}")
    assert value >= threshold
