"""The GPU path. All but CUDA's own capture runs on a CPU: torch's `meta` device stands in to show what would cross."""

import pytest
import torch

import treadle
from engine import Context
from engine.data.batch import make_batch
from middleware import nstep_reward_enhancer, replay

SHORT = {"run.env_steps": 400, "policy.learn.warmup_steps": 100, "eval.episodes": 1, "replay.size": 200}


@pytest.mark.parametrize(("preset", "more"), [("dqn", {"policy.nstep": 3, "replay.prioritized": True}), ("r2d2", {})])
def test_drawing_from_the_devices_copy_of_replay_changes_nothing(preset, more, monkeypatch, tmp_path):
    settings = {**SHORT, "replay.size": 350, **more}
    usual = treadle.train(preset, out=tmp_path / "host", **settings)
    monkeypatch.setattr(replay, "replay_device", torch.device)
    mirrored = treadle.train(preset, out=tmp_path / "mirror", **settings)
    assert usual.updates > 0
    assert mirrored.weights_sha256 == usual.weights_sha256


def test_the_n_step_fold_leaves_observations_on_their_device():
    obs, flags = torch.zeros(5, 3, 4, device="meta"), torch.zeros(5, 3, dtype=torch.bool)
    rows = {"obs": obs, "next_obs": obs, "reward": torch.ones(5, 3), "terminated": flags, "truncated": flags}
    ctx = Context(train_data=make_batch(rows))
    nstep_reward_enhancer({"policy": {"nstep": 3, "discount_factor": 0.5}})(ctx)
    assert (ctx.train_data.next_obs.is_meta, ctx.train_data.next_obs.shape) == (True, (5, 4))
    assert ctx.train_data.reward.tolist() == [1.75] * 5
