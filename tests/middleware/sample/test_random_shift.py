from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces

from engine import ConfigError, make_batch
from middleware import random_shift
from middleware.sample.random_shift import shifted
from policies import PPOGSDEPolicy
from tests.learning.tasks import ImageRecall
from tests.policies.batches import VECTOR
from tests.resume.stopping import assert_stops_change_nothing, small
from treadle.testing import run_stages


def test_the_gap_is_filled_with_the_edge():
    images = torch.arange(1, 7).view(1, 2, 3).expand(3, 2, 3)
    moved = shifted(images, (-2, -1), 1, np.array([[1, 1], [0, 2], [2, 0]]))
    assert moved.tolist() == [[[1, 2, 3], [4, 5, 6]], [[2, 3, 3], [2, 3, 3]], [[4, 4, 5], [4, 4, 5]]]


@pytest.mark.parametrize(("shape", "down"), [((8, 9), -2), ((2, 8, 9), -2), ((8, 9, 3), -3), ((2, 8, 9, 3), -3)])
@pytest.mark.parametrize("layout", [(200,), (200, 2)], ids=["rows", "sequences"])
def test_each_row_moves_as_a_whole_by_its_own_draw(shape, down, layout):
    def planes(images):
        return images.movedim((down, down + 1), (-2, -1)).reshape(200, -1, 8, 9)

    space = spaces.Dict(camera=spaces.Box(0, 255, shape, np.uint8), joints=VECTOR)
    images, joints = torch.randint(256, (*layout, *shape), dtype=torch.uint8), torch.rand(*layout, 3)
    before, obs = images.clone(), {"camera": images, "joints": joints}
    batch = run_stages(random_shift(space, pad=1), train_data=make_batch({"obs": obs, "next_obs": obs})).train_data
    padded, draws = F.pad(planes(images), [1] * 4, "replicate"), []
    crops = torch.stack([padded[..., top : top + 8, left : left + 9] for top in range(3) for left in range(3)])
    for seen in (batch.obs, batch.next_obs):
        matches = (crops == planes(seen.camera)).flatten(2).all(2)
        assert matches.any(0).all()
        assert matches.any(1).all()
        assert seen.joints.equal(joints)
        draws.append(matches)
    assert not draws[0].equal(draws[1])
    assert images.equal(before)


def test_all_that_one_memory_sees_moves_together():
    images = torch.arange(64, dtype=torch.uint8).view(1, 8, 8).expand(60, 8, 8)
    rows = {"obs": images, "next_obs": images, "state_in": torch.zeros(60, 1), "cut": torch.arange(60) % 3 == 2}
    batch = run_stages(random_shift(spaces.Box(0, 255, (8, 8), np.uint8)), train_data=make_batch(rows)).train_data
    centres = batch.obs[:, 4, 4].view(20, 3)
    assert (centres == centres[:, :1]).all()
    assert len(centres.unique()) > 5
    assert batch.next_obs.equal(batch.obs)


def test_the_state_of_exploration_noise_is_no_memory():
    space = spaces.Box(0, 255, (8, 8), np.uint8)
    model = {"encoder": {"type": "a3c", "kwargs": {"channels": 2}}}
    policy = PPOGSDEPolicy(space, spaces.Box(-1, 1, (1,)), {"model": model})
    images = torch.arange(64, dtype=torch.uint8).view(1, 8, 8).expand(60, 8, 8)
    rows = {"obs": images, "next_obs": images, "state_in": torch.zeros(60, 2), "cut": torch.arange(60) == 59}
    batch = run_stages(random_shift(space, policy=policy), train_data=make_batch(rows)).train_data
    assert len(batch.obs[:, 4, 4].unique()) > 5
    assert not batch.next_obs.equal(batch.obs)


def test_observations_with_no_image_are_refused():
    with pytest.raises(ConfigError, match="finds no image"):
        random_shift(VECTOR)


@pytest.mark.parametrize("settings", ["dqn replay.prioritized=true", "pqn run.collectors=2"])
def test_a_run_resumes_exactly(settings, workers):
    preset, *own = settings.split()
    own += ["run.env_steps=156", "policy.model.encoder={type: a3c, kwargs: {channels: 2}}"]
    stages = {"shift": {"type": "random_shift", "before": "trainer"}}
    assert_stops_change_nothing(preset, *small(preset), *own, env=partial(ImageRecall, 2), stages=stages, stops=(2,))
