"""Each family under MPS's rules, which have no float64, and runs that move between devices."""

from pathlib import Path

import pytest
import torch

import treadle
from engine import checkpoint
from engine.seeding import Generators
from tests.devices.runs import assert_trains_as_on_the_cpu, brief
from tests.devices.test_replay import assert_stores_the_spaces_dtypes
from tests.middleware.reward_models.test_contract import MODELS, POLE, PPO, with_model
from tests.resume.stopping import resume

NORMALIZED = ["policy.normalize.observations=true", "policy.normalize.rewards=true"]
FEW = "policy.learn.updates_per_step=0.04"


@pytest.mark.parametrize(
    "settings",
    [
        "impala",
        f"rainbow {FEW}",
        f"ngu {FEW}",
        f"sac {FEW}",
        f"mbpo {FEW}",
        "sil",
        "marwil",
        "lin-ts",
        "lin-ucb env.kwargs.items=true",
        "maml",
        "networked-pg",
    ],
)
def test_each_family_trains_as_on_the_cpu(mps, settings):
    preset, *own = settings.split()
    assert_trains_as_on_the_cpu(mps, *brief(preset), *own, exactly=False)


def test_every_reward_model_and_the_normaliser_train_as_on_the_cpu(mps):
    settings = [*PPO, *NORMALIZED, "run.env_steps=42"]
    assert_trains_as_on_the_cpu(mps, *settings, exactly=False, **with_model(" ".join(MODELS), POLE))


@pytest.mark.parametrize(
    ("settings", "wide"), [(["ppo", *NORMALIZED, "reward_model.type=rnd"], "normalizer/obs/mean"), (["lin-ts"], "gram")]
)
def test_a_run_moves_between_devices_and_keeps_its_float64(mps, settings, wide):
    def weights(result):
        return checkpoint.load(checkpoint.latest(Path(result.run_dir)))["parts"]["policy"]["weights"]

    settings = [*brief(settings[0]), *settings[1:], "run.env_steps=26"]
    moving = treadle.train(*settings, f"run.device={mps}", progress=False)
    assert weights(moving)[wide].dtype is torch.float64
    moving = resume(moving.run_dir, "run.device=cpu", "run.env_steps=52")
    moving = resume(moving.run_dir, f"run.device={mps}", "run.env_steps=78")
    staying = treadle.train(*settings, progress=False)
    for steps in (52, 78):
        staying = resume(staying.run_dir, f"run.env_steps={steps}")
    torch.testing.assert_close(weights(moving), weights(staying), rtol=1e-3, atol=1e-4)


def test_replay_keeps_a_tensor_environments_float64(mps):
    assert_stores_the_spaces_dtypes(mps, "cpu", mps)


def test_the_devices_own_generator_is_saved_and_a_checkpoint_without_it_loads(device, tmp_path):
    torch.rand(1, device=device)
    state = checkpoint.load(checkpoint.save(tmp_path, 0, Generators().state_dict()))
    first = torch.rand(3, device=device).tolist()
    Generators().load_state_dict({**{key: each for key, each in state.items() if key != device}, "cuda": None})
    assert torch.rand(3, device=device).tolist() != first
    Generators().load_state_dict(state)
    assert torch.rand(3, device=device).tolist() == first
