"""Short runs on a device, held against the same on the CPU."""

import torch

import treadle
from engine import task
from tests.devices import stand_in
from tests.devices.traffic import PerIteration
from tests.recordings import is_offline
from tests.resume.stopping import small
from treadle.training import use_recipe


def brief(preset):
    """Settings for a few iterations of a preset, of which some train."""
    steps = [] if is_offline(preset) else ["run.env_steps=130"]
    return [preset, *small(preset), *steps, "eval.every=null", "eval.episodes=1", "eval.max_episode_steps=5"]


def weights_after(*settings, **overrides):
    result = treadle.train(*settings, progress=False, **overrides)
    assert result.updates > 0
    return treadle.load(result.run_dir).policy.get_weights()


def assert_trains_as_on_the_cpu(device, *settings, exactly=True, **overrides):
    """The stand-in computes as the CPU does, so its weights are the very same. A real device rounds in its own way.

    Adam turns a gradient near 0 into a step of either sign, so then the bound is on the mean of the differences.
    """
    there = weights_after(*settings, "run.compile=true", f"run.device={device}", **overrides)
    here = weights_after(*settings, "run.compile=false", **overrides)
    if exactly and device == stand_in.NAME:
        torch.testing.assert_close(there, here, rtol=0, atol=0)
    gaps = torch.cat([(there[name] - here[name]).abs().flatten() / (1 + here[name].abs().flatten()) for name in here])
    assert gaps.mean() < 2e-5


def crossings_by_iteration(device, *settings, **overrides):
    """What crossed in each iteration of the preset's own pipeline."""
    cfg = treadle.load_config(*settings, "run.compile=true", f"run.device={device}", **overrides)
    with task.start(cfg):
        task.use(counter := PerIteration())
        use_recipe(cfg, progress=False)
        task.run()
    return counter.iterations
