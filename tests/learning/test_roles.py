"""What is learned in one process is learned in roles."""

import pytest

import treadle
from tests.learning.checks import check, train
from tests.roles.parts import ROOT, rows_of

pytestmark = [pytest.mark.learning, pytest.mark.usefixtures("workers")]


@pytest.mark.parametrize("cluster", [None, "local"])
def test_the_her_example_learns_with_two_collectors(cluster):
    treadle.run(ROOT / "examples/her.py", collectors=2, cluster=cluster, out="run")
    last = rows_of("run")[-1]
    print(last["final/success"])
    assert last["final/success"] >= 0.9


@pytest.mark.parametrize(("preset", "steps"), [("impala", 150_000), ("appo", 150_000), ("apex-dqn", 100_000)])
def test_collectors_that_run_ahead_learn_cartpole(preset, steps):
    def measure(seed, *settings):
        return train(preset, seed, f"run.env_steps={steps}", *settings).eval_return

    check(measure, lambda value: value >= 200, ablation=lambda seed: measure(seed, "policy.discount_factor=0"))
