"""The diagnostics on a device."""

import pytest

import treadle
from tests.devices.runs import crossings_by_iteration
from tests.roles.parts import rows_of

pytestmark = pytest.mark.learning

SHORT = ("run.env_steps=1536", "env.num_envs=16", "policy.collect.steps_per_env=16", "policy.model.hidden_sizes=[8]")
SHORT += ("eval.episodes=1", "eval.max_episode_steps=5", "env.id=Pendulum-v1")
SAC = ("sac", *SHORT, "policy.learn.warmup_steps=512", "policy.learn.updates_per_step=0.004")
PPO = ("ppo", *SHORT, "env.type=tensor", "policy.learn.epochs=1", "policy.learn.batch_size=256")


def test_the_figures_are_those_of_the_cpu(device):
    def figures(device):
        result = treadle.train(*SAC, "run.compile=false", f"run.device={device}", progress=False)
        return {name: value for row in rows_of(result.run_dir) for name, value in row.items() if "diagnostics" in name}

    there = figures(device)
    assert "diagnostics/realised_return" in there
    assert there == pytest.approx(figures("cpu"), rel=0.02, abs=0.01)


@pytest.mark.parametrize("settings", [SAC, PPO], ids=["sac", "ppo"])
def test_only_an_iteration_that_measures_waits_for_more(device, settings):
    on, off = (crossings_by_iteration(device, *settings, f"log.diagnostics={each}") for each in ("true", "false"))
    more = [measured.waits - plain.waits for measured, plain in zip(on, off, strict=True)]
    assert 0 < more.pop(3) <= 4
    assert not any(more)
