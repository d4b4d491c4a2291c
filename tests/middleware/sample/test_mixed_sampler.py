"""A dataset's rows beside replay's."""

import numpy as np
import pytest

import treadle
from engine import ConfigError
from engine.data.batch import to_arrays
from policies import SACPolicy
from tests.learning.test_continuous import ContinuousLoop
from tests.recordings import saved

SETTINGS = "run.env_steps=40", "policy.learn.warmup_steps=20", "policy.learn.batch_size=8", "eval.episodes=1"
SETTINGS += "policy.model.hidden_sizes=[4]", "policy.discount_factor=0.5", "run.compile=false"


def trained(*assignments, preset="sac", share=0.5, reward=8, **overrides):
    """The environment always shows 1 and pays 1. The dataset is episodes of two steps, which show 0 and pay 8."""
    zeros, batches = np.zeros((10, 1)), []
    arrays = {"observations": zeros, "actions": zeros, "rewards": np.full(10, reward), "terminals": np.arange(10) % 2}
    stages = {
        "mixed": {"type": "mixed_sampler", "replace": "replay_sampler", "kwargs": {"share": share}},
        "note": {"type": lambda ctx: batches.append(to_arrays(ctx.train_data)), "after": "trainer"},
    }
    settings = *SETTINGS, f"data.source={saved(arrays)}", *assignments
    result = treadle.train(preset, *settings, env=ContinuousLoop, stages=stages, progress=False, **overrides)
    return result, batches


@pytest.mark.parametrize(("share", "recorded"), [(0.5, 4), (0.25, 2)])
def test_each_batch_has_its_share_of_whole_rows_from_the_dataset(share, recorded):
    _, batches = trained("policy.explore.correlation=0.5", share=share)
    assert len(batches) == 20
    for batch in batches:
        assert batch.reward.tolist() == [8] * recorded + [1] * (8 - recorded)
        assert (batch.obs[:, 0] == (batch.reward == 1)).all()
        assert (batch.discount == 0.5 * ~batch.terminated).all()


def test_n_step_returns_stop_at_the_ends_of_both_kinds_of_episode():
    _, batches = trained("policy.nstep=2")
    rows = {pair for batch in batches for pair in zip(batch.reward.tolist(), batch.discount.tolist(), strict=True)}
    assert rows == {(12, 0), (8, 0), (1.5, 0.25), (1, 0.5)}


def test_the_normaliser_counts_the_dataset_once():
    weights = treadle.load(trained("policy.normalize.observations=true")[0].run_dir).policy.get_weights()
    assert (weights["normalizer/obs/count"].item(), weights["normalizer/obs/mean"].item()) == pytest.approx((50, 0.8))


def test_a_changed_dataset_is_refused_on_resuming():
    folder = trained()[0].run_dir
    with pytest.raises(ConfigError, match="has changed since the run began"):
        trained("run.env_steps=60", preset=None, reward=7, resume=folder)


@pytest.mark.parametrize(
    ("assignments", "share", "message"),
    [(["replay.prioritized=true"], 0.5, "draws its rows evenly"), ([], 0.01, "takes 0 of a batch's 8 rows")],
)
def test_refusals(assignments, share, message):
    with pytest.raises(ConfigError, match=message):
        trained(*assignments, share=share)


def test_a_column_that_the_dataset_lacks_is_refused():
    policy = SACPolicy.with_updates(extra_action_out_fn=lambda policy, step, sampled: {"seen": step.obs})
    with pytest.raises(ConfigError, match=r"columns \['seen'\], which the dataset lacks"):
        trained(policy=policy)
