"""Every preset on a device, against the same run on the CPU."""

import pytest
import torch

from engine import task
from tests.devices.runs import assert_trains_as_on_the_cpu, brief, weights_after
from tests.resume.stopping import assert_stops_change_nothing, small
from treadle import load_config
from treadle.config.presets import presets


@pytest.mark.parametrize("preset", presets())
def test_every_preset_trains_as_on_the_cpu(preset, device):
    """On the CPU a batch of sequences lies time first in memory, so its sums are taken in another order."""
    policy = load_config(preset).policy
    same_draws = ["policy.model.dropout=0"] * ("dropout" in policy.get("model", ()))  # a device has its own generator
    assert_trains_as_on_the_cpu(device, *brief(preset), *same_draws, exactly="sequence" not in policy)


@pytest.mark.parametrize(
    "settings",
    [
        "ppo policy.learn.kl_target=1e-4 policy.normalize.observations=true reward_model.type=rnd",
        "ppo env.id=tests.devices.envs:Camera policy.model.memory=lstm policy.model.memory_size=8",
        "impala env.id=tests.devices.envs:Camera",
        "rainbow",
        "r2d2",
        "sac",
        "td3",
        "droq",
        "mappo",
        "ppo env.type=tensor",
        "dqn-her-bitflip env.type=tensor env.kwargs.bits=4",
    ],
)
def test_a_run_resumes_exactly(settings, device):
    """The first calls after a stop are eager, where the run that never stopped replays a graph."""
    preset, *own = settings.split()
    own += ["run.env_steps=260", "run.compile=true", f"run.device={device}", "eval.max_episode_steps=5"]
    assert_stops_change_nothing(preset, *small(preset), *own, stops=(6,))


@pytest.mark.parametrize("preset", ["ppo", "dqn"])
def test_uint16_observations(preset, device):
    assert_trains_as_on_the_cpu(device, *brief(preset), "env.id=tests.devices.envs:Depth")


@pytest.mark.parametrize(
    "settings", ["ppo run.evaluators=1", "impala run.lockstep=true", "dqn run.lockstep=true", "a3c run.lockstep=true"]
)
def test_a_learner_on_the_device_with_collectors_on_the_cpu(settings, device, workers):
    preset, *own = settings.split()
    assert_trains_as_on_the_cpu(device, *brief(preset), *own, "run.collectors=2", "run.env_steps=260", exactly=False)


def test_a_run_on_the_device_learns_something_else_from_another_seed(device):
    """Or the comparisons above could not fail."""
    first, second = (weights_after(*brief("ppo"), f"run.device={device}", seed=seed) for seed in (0, 1))
    assert max((first[name] - second[name]).abs().mean() for name in first) > 0.01


@pytest.mark.parametrize("fastest", [False, True])
def test_a_run_asks_cudnn_for_repeatable_convolutions_unless_its_fastest_are_wanted(fastest, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", fastest)
    with task.start({"seed": 0}):
        assert torch.backends.cudnn.deterministic is not fastest
    assert not torch.backends.cudnn.deterministic
