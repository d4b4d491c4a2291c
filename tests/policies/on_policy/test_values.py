"""The critic's values along fresh rows: right, and each computed once."""

import numpy as np
import pytest
import torch
from torch import nn

from engine.data.batch import to_tensors
from engine.data.columns import Columns
from middleware import StepCollector, episode_joiner
from policies import A2CPolicy, IMPALAPolicy, PPOPolicy, predict_rows
from policies.networks.layout import Layout
from policies.on_policy.prediction import next_values_in_order
from tests.helpers import config, counters, episode, joined, listed, run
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


def test_the_last_row_bootstraps_even_if_it_is_not_cut():
    policy = A2CPolicy(ONE_INPUT, TWO, {"gae_lambda": 0, "normalize": {"rewards": False}}, model=Shared())
    rows = episode([0, 0], start=1) | {"cut": np.zeros(2, bool)}
    assert listed(policy.postprocess_trajectory(rows), "value_target") == [1, 1.5]


def test_a_subclasss_distribution_is_given_the_observations():
    class Tilted(IMPALAPolicy):
        def distribution(self, obs, outputs=None):
            return super().distribution(obs, outputs + torch.cat([obs, 0 * obs], 1))

    rows = episode([0, 0], start=1) | {"behaviour": np.zeros((2, 2), np.float32)}
    batch = Tilted(ONE_INPUT, TWO, compile=True).postprocess_trajectory(rows)
    torch.testing.assert_close(batch.log_prob, torch.tensor([1.0, 2.0]).sigmoid().log())


def test_episodes_that_were_saved_without_values_join_those_that_have_them():
    cfg, joiner, ended = config("a2c", "policy.collect.steps_per_env=1"), episode_joiner(), []
    collector = StepCollector(cfg, A2CPolicy(ONE_INPUT, TWO, model=Shared()), counters(cfg, 1, 2))

    def forget_values(ctx):
        ended.append(ctx.episodes)
        state = joiner.state_dict()
        for pieces in state["unfinished"][0]:
            for piece in pieces:
                del piece["value"]
        joiner.load_state_dict(state)

    run(collector, joiner, forget_values, steps=2)
    assert "value" in ended[0]
    assert "value" not in ended[1]
    assert ended[1].valid.tolist() == [[True, False], [True, True]]
