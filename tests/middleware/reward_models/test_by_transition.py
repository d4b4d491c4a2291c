"""Reward models and HER models that are written as DI-engine's are, a transition at a time."""

import copy

import numpy as np
import pytest
import torch

from engine import ConfigError, ReplayBuffer, TreadleError, make_batch, make_envs
from middleware import HerRewardModel, her_data_enhancer, nstep_reward_enhancer, reward_estimator
from tests.helpers import config, episode, joined, listed, run

ROWS = 20  # more than there are columns


def by_number(data):
    for row in range(len(data)):
        data[row]["reward"] += data[row]["obs"][0]


def by_assignment(data):
    for row in range(len(data)):
        data[row]["reward"] = float(data[row]["reward"]) + row


def by_attribute(data):
    for row in range(len(data)):
        data[row].reward = data[row].reward + data[row].obs


def by_item(data):
    bonuses = torch.stack([item["obs"] for item in data])[:, 0].chunk(len(data))
    for item, bonus in zip(data, bonuses, strict=True):
        item["reward"] += bonus


def by_enumeration(data):
    for row, item in enumerate(data):
        item["reward"] = 1 + row


def in_copies(data):
    copies = [{key: copy.deepcopy(value) for key, value in item.items()} for item in data]
    for item in copies:
        item["reward"] += item["obs"]
    return copies


def in_a_deep_copy(data):
    by_number(data := copy.deepcopy(data))
    return data


def in_a_clone(data):
    by_assignment(data := data.clone())
    return data


def by_counting(data):
    for row, _ in enumerate(data):
        if "obs" in data[row] and not data[row]["done"]:
            before = data[row]["reward"]
            data[row]["reward"] = 100
            data[row]["reward"] = before + row


def after_an_edit(data):
    data["reward"] += 1
    kept = list(data)
    for row, item in enumerate(kept):
        item["reward"].add_(row - 1)


def by_name(data):
    data["reward"] += 1000  # which the call with rows must not leave behind
    assert all(getattr(data, name).shape[0] == ROWS for name in data)
    return data.obs[:, 0] + data.reward - 1001


@pytest.mark.parametrize(
    "model",
    [
        by_number,
        by_assignment,
        by_attribute,
        by_item,
        by_enumeration,
        by_counting,
        after_an_edit,
        in_copies,
        in_a_deep_copy,
        in_a_clone,
        by_name,
    ],
)
def test_every_row_gets_its_bonus_once(model):
    stage, rewards = reward_estimator(config(), model), []

    def fresh(ctx):
        ctx.train_data = make_batch(episode([1] * ROWS))

    run(fresh, stage, lambda ctx: rewards.append(listed(ctx.train_data, "reward")), steps=2)
    assert rewards == [list(range(1, ROWS + 1))] * 2


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda data: [dict(item.items()) for item in data][:5], "one number for each of 20 rows"),
        (lambda data: [{"obs": item["obs"]} for item in data], "should give each transition a `reward`"),
    ],
)
def test_a_result_that_leaves_rows_out_is_refused(model, message):
    with pytest.raises(TreadleError, match=message):
        run(reward_estimator(config(), model), train_data=make_batch(episode([1] * ROWS)))


class EndsEarly:
    """Gives each episode as it is, and again with a success at its second step."""

    episode_size = 2

    def estimate(self, episode):
        changed = copy.deepcopy(episode[:2])
        changed[1].update(reward=torch.tensor([10.0]), done=True)
        changed[0]["obs"] += 100
        return [episode, changed]


class Derived(HerRewardModel):
    estimate = EndsEarly.estimate


def drawn(model, nstep=1):
    cfg, buffer_ = config("dqn", f"policy.nstep={nstep}"), ReplayBuffer(10)
    buffer_.push(joined(episode([1, 2, 4], "truncated"), episode([1, 2, 4], "terminated", start=10)))
    batch = run(her_data_enhancer(cfg, buffer_, model), *[nstep_reward_enhancer(cfg)] * (nstep > 1)).train_data
    assert buffer_.gather(np.arange(6)).obs.max() == 12
    return sorted(zip(*listed(batch, "obs", "reward", "discount"), strict=True))


@pytest.mark.parametrize("derived", [False, True])
def test_a_her_model_with_estimate_gives_the_batch(derived):
    cfg = config("dqn-her-bitflip", "her.episode_size=2")
    model = Derived(cfg, make_envs(cfg)) if derived else EndsEarly()
    assert drawn(model) == [
        *[(0, 1, 0.5), (1, 2, 0.5), (1, 10, 0), (2, 4, 0.5)],
        *[(10, 1, 0.5), (11, 2, 0.5), (11, 10, 0), (12, 4, 0)],
        *[(100, 1, 0.5), (110, 1, 0.5)],
    ]


def test_a_goal_that_is_reached_at_the_time_limit_does_not_bootstrap():
    def estimate(self, episode):
        episode[-1]["done"] = True
        return [episode]

    assert drawn(type("LastGoal", (EndsEarly,), {"estimate": estimate})())[2] == (2, 4, 0)


def test_n_step_sums_follow_the_relabelled_episode():
    assert drawn(EndsEarly(), nstep=3)[::4] == [(0, 3, 0.125), (10, 3, 0), (100, 6, 0)]


def test_a_her_model_of_another_form_is_refused():
    flat = type("Flat", (EndsEarly,), {"estimate": lambda self, episode: episode})
    with pytest.raises(TreadleError, match="Flat.estimate should return a list of episodes"):
        drawn(flat())
    with pytest.raises(ConfigError, match="has `episode_size` and estimate"):
        drawn(object())
