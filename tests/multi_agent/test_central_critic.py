from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from engine.data.batch import to_tensors
from middleware import postprocessor
from policies.multi_agent.central_critic import explained_variance
from tests.multi_agent.games import Visits
from tests.multi_agent.parts import collecting, config, valid


class Sums(nn.Module):
    """Its value is the sum of the observations that it sees. Its baseline adds 100 for each other's action 1."""

    def value(self, obs, others):
        return obs[:, 0] + sum(other["obs"][:, 0] * other["present"] for other in others.values())

    def forward(self, obs, others):
        value = self.value(obs, others)
        return value, value + 100 * sum(other["action"] * other["present"] for other in others.values())


def postprocessed(algorithm, stays, steps, mapping="separate", critic=Sums):
    """The run, b's rows, and a's actions by time."""
    cfg = config(algorithm, partial(Visits, stays), "policy.gae_lambda=1", f"agents.mapping={mapping}", steps=steps)
    own, other = ("b", "a") if mapping == "separate" else ("shared", "shared")
    with collecting(cfg) as run:
        policy = run.policies[own]
        policy.model.central_critic = critic() if critic else policy.model.central_critic
        fragments, kept = run.keep(other), run.keep(own, "train_data", postprocessor(cfg, policy))
        run.task.run(max_step=1)
    return policy, kept[0], valid(fragments[0], "action")


@pytest.mark.parametrize(("algorithm", "mapping"), [("ca2c", "separate"), ("mappo", "shared")])
@pytest.mark.parametrize(
    ("a_stays", "steps", "values", "targets"),
    [
        # b is there from time 1 to 3, and sees 11, 12, 13. Its steps pay 5 and 1, and a sees the time.
        ((0, 2, "terminated"), 3, [11 + 1, 12], [5 + 7.5 / 2, 1 + 13 / 2]),
        ((0, 2, "terminated"), 2, [11 + 1], [5 + 12 / 2]),  # a is gone from the state at the cut
        ((0, 2, "truncated"), 2, [11 + 1], [5 + 12 / 2]),
        ((0, 3, "truncated"), 2, [11 + 1], [5 + (12 + 2) / 2]),  # a goes on, and its next action is not needed
        ((0, 3, "truncated"), 3, [11 + 1, 12 + 2], [5 + 9 / 2, 1 + (13 + 3) / 2]),  # one time limit stops both
    ],
)
def test_rows_are_joined_by_time_and_only_the_others_actions_are_in_the_baseline(
    algorithm, mapping, a_stays, steps, values, targets
):
    _, rows, actions = postprocessed(algorithm, {"a": a_stays, "b": (1, 3, "truncated")}, steps, mapping)
    of_b = rows.obs[:, 0] > 10
    baselines = np.array(values) + 100 * np.array([*actions, 0][1 : 1 + len(values)])
    assert rows.value_target[of_b].tolist() == targets
    assert rows.advantage[of_b].tolist() == (targets - baselines).tolist()


@pytest.mark.parametrize("algorithm", ["ca2c", "mappo"])
def test_the_loss_fits_both_estimates_and_reads_nothing_of_an_absent_agent(algorithm):
    policy, rows, _ = postprocessed(algorithm, None, 4, critic=None)
    batch, critic = to_tensors(rows), policy.model.central_critic
    with torch.no_grad():
        critic.head.layers[0].weight.zero_()
        critic.head.layers[0].bias.fill_(1)
        critic.correction.layers[-1].bias.fill_(2)
        seen = critic(batch.obs, batch.others)[1]
        batch.others["0"].obs.add_(1)
        batch.others["0"].action.copy_(1 - batch.others["0"].action)
        assert (critic(batch.obs, batch.others)[1] != seen).tolist() == [True, True, False, False]
        critic.correction.layers[-1].weight.zero_()
    batch.value_target.fill_(5)  # against a value of 1, and a baseline of 3
    stats = policy.compute_gradients(batch)[1]
    assert (stats["value_loss"], stats["state_value_loss"]) == (4, 16)
    entropy = policy.cfg.learn.entropy_weight * stats["entropy"]
    assert stats["loss"] == pytest.approx(stats["policy_loss"] + (4 + 16) / 2 - entropy)


def test_explained_variance():
    target = torch.tensor([0.0, 4.0])
    assert [explained_variance(value, target) for value in (target + 3, target / 2, target * 0)] == [1, 0.75, 0]
    assert explained_variance(target, torch.ones(2)) == 0
