"""What is learned in one process is learned in roles."""

from functools import partial

import pytest

import treadle
from engine import Role, task
from policies.core.built import BuiltPolicy
from tests.learning.checks import assert_mostly, check, train
from tests.learning.tasks import Fork, Tightrope
from tests.learning.test_policy_lag import uncorrected, with_vtrace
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
    """The presets as they are. The checks below take out what is particular to each."""
    assert_mostly(lambda seed: train(preset, seed, f"run.env_steps={steps}").eval_return, lambda value: value >= 200)


def fork_for_collectors_that_stay_uniform():
    if task.roles == {Role.COLLECTOR}:
        BuiltPolicy.set_weights = lambda policy, weights: None
    return Fork()


@pytest.mark.parametrize("preset", ["impala", "appo"])
def test_vtrace_corrects_for_collector_processes_that_lag_for_ever(preset):
    def measure(seed):
        settings = ("run.env_steps=20_000", "policy.collect.steps_per_env=10", "policy.learn.batch_size=100")
        return train(
            preset, seed, *settings, "run.compile=false", env=fork_for_collectors_that_stay_uniform
        ).eval_return

    check(measure, lambda value: value >= 0.9, ablation=partial(with_vtrace, uncorrected, measure))


def tightrope_return(seed, ladder=7):
    settings = ("run.env_steps=40_000", "policy.discount_factor=0.5", "policy.model.hidden_sizes=[64]")
    settings += ("policy.explore.epsilon=0.4", "policy.nstep=3", "policy.learn.target_period=500")
    return train("apex-dqn", seed, *settings, f"policy.epsilon_ladder={ladder}", env=Tightrope).eval_return


def test_the_epsilon_ladder_takes_ape_x_further_than_one_epsilon():
    check(tightrope_return, lambda value: value == 50, ablation=partial(tightrope_return, ladder="null"))
