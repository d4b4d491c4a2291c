"""The critic's values along fresh rows: right, and each computed once."""

import numpy as np
import pytest
import torch
from torch import nn

from engine.data.batch import to_tensors
from engine.data.columns import Columns
from policies import A2CPolicy, IMPALAPolicy, PPOPolicy, predict_rows
from policies.networks.layout import Layout
from policies.on_policy.prediction import next_values_in_order
from tests.helpers import episode, joined, listed
from tests.policies.networks.test_recurrence import ONE_INPUT, TWO, second_rollout


class Shared(nn.Module):
    """The value is `scale` times the observation."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, obs):
        return self.scale * torch.cat([obs, -obs], 1)

    def value(self, obs):
        return self.scale * obs[:, 0]

    def forward_with_value(self, obs):
        return self(obs), self.value(obs)


class Counting(Shared):
    rows = 0

    def value(self, obs):
        self.rows += len(obs)
        return super().value(obs)


def two_streams(length=10):
    rows = joined(episode([0] * length, "truncated", start=1), episode([0] * length, start=5000))
    return rows | {"cut": np.arange(2 * length) % length == length - 1}


def acted(policy):
    rows = two_streams()
    return rows | policy.compute_actions(rows["obs"])[2]


@pytest.mark.parametrize("policy_class", [PPOPolicy, A2CPolicy])
@pytest.mark.parametrize(("scale", "computed"), [(1, 4), (2, 4 + 22)])
def test_values_from_acting_are_used_unless_the_weights_have_changed(policy_class, scale, computed):
    policy = policy_class(ONE_INPUT, TWO, {"gae_lambda": 0, "normalize": {"rewards": False}}, model=Counting())
    rows = acted(policy)
    policy.model.scale.data.fill_(scale)
    policy.model.rows = 0
    batch = to_tensors(policy.postprocess_trajectory(rows))
    assert batch.value_target.tolist() == (0.5 * scale * rows["next_obs"][:, 0]).tolist()
    assert (batch.value_target - batch.advantage).tolist() == (scale * rows["obs"][:, 0]).tolist()
    assert policy.model.rows == computed


def test_a_recurrent_critics_recorded_values_give_the_advantages_of_unrolling(monkeypatch):
    policy, batch = second_rollout("a2c")
    unrolled = policy.postprocess_trajectory({name: batch[name] for name in batch.keys() - {"value"}})
    monkeypatch.delattr("policies.on_policy.prediction.unroll")
    torch.testing.assert_close(policy.postprocess_trajectory(batch).advantage, unrolled.advantage)


def test_compiled_blocks_serve_any_number_of_rows():
    cfg = {"gae_lambda": 0, "normalize": {"rewards": False}}
    policy = A2CPolicy(ONE_INPUT, TWO, cfg, model=Shared(), compile=True)
    for length in (1, 32, 33, 256, 700):
        rows = two_streams(length)
        assert listed(policy.postprocess_trajectory(rows), "value_target") == (rows["next_obs"][:, 0] / 2).tolist()
    assert policy.compile_plan.sizes["value pass"].compiled == {64, 512}
    assert not policy.compile_plan.mismatches


def test_impala_runs_its_critic_again_only_at_the_ends():
    policy, rows = IMPALAPolicy(ONE_INPUT, TWO, model=Counting()), Columns(two_streams())
    batch = to_tensors(Layout.measure(rows, unrolls=False).added_to(rows))
    assert next_values_in_order(policy, batch, predict_rows(policy, batch)).tolist() == batch.next_obs[:, 0].tolist()
    assert policy.model.rows == 22
