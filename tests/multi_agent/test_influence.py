import math
from functools import partial

import numpy as np
import pytest
import torch

from engine import ConfigError, WiringError
from engine.data.batch import to_tensors
from engine.data.columns import concatenate
from middleware import influence_estimator, postprocessor
from policies.losses.influence import influence
from policies.multi_agent.moa import moa_loss
from tests.multi_agent.games import Visits
from tests.multi_agent.parts import collecting, config

STAYS = {"a": (0, 5, "truncated"), "b": (0, 3, "terminated"), "c": (2, 5, "truncated")}
SMALL = ("policy.influence.memory_size=3", "policy.model.hidden_sizes=[3]")


@pytest.mark.parametrize(
    ("predicted", "own", "divergence", "expected"),
    [
        ([[0.9, 0.1], [0.3, 0.7]], [0.25, 0.75], "kl", 0.9 * math.log(0.9 / 0.45) + 0.1 * math.log(0.1 / 0.55)),
        ([[0.9, 0.1], [0.9, 0.1]], [0.25, 0.75], "kl", 0),  # the other pays no heed
        ([[1, 1e-30], [1e-30, 1]], [1, 0], "kl", 0),  # there was no choice
        ([[1, 1e-30], [1e-30, 1]], [0.5, 0.5], "kl", math.log(2)),
        ([[1, 1e-30], [1e-30, 1]], [0.5, 0.5], "jensen-shannon", 0.75 * math.log(4 / 3)),
    ],
)
def test_influence_by_hand(predicted, own, divergence, expected):
    measured = influence(torch.tensor([predicted]).log(), torch.tensor([own]).log(), torch.tensor([0]), divergence)
    assert measured.tolist() == pytest.approx([expected], abs=1e-6)


def estimated(algorithm, *assignments, steps, fragments=1, sees=None):
    """a's policy, whose model has strong opinions; each agent's fragments, joined; and a's postprocessed rows."""
    cfg = config(algorithm, partial(Visits, STAYS, sees=sees), *SMALL, *assignments, steps=steps)
    with collecting(cfg) as run:
        policy = run.policies["a"]
        policy.model.other_agents.head.weight.data.mul_(3)
        run.task.use(influence_estimator(run.policies))
        kept = {name: run.keep(name) for name in STAYS}
        rows = run.keep("a", "train_data", postprocessor(cfg, policy))
        run.task.run(max_step=fragments)
    return policy, {name: concatenate(each) for name, each in kept.items()}, rows[0]


def test_labels_are_the_next_actions_of_those_who_are_there_within_one_episode():
    _, by_agent, rows = estimated("moa-ppo", steps=7)
    b, c = (by_agent[name].action[:, 0].tolist() for name in "bc")
    assert rows.moa.actions.T.tolist() == [[*b[:3], -1, -1, *b[5:]], [-1, -1, *c[2:5], -1, -1]]
    assert rows.moa.next_actions.T.tolist() == [[*b[1:3], -1, -1, -1, b[6], -1], [-1, -1, *c[3:5], -1, -1, -1]]


def test_an_unseen_agent_is_neither_read_nor_predicted_nor_counted():
    _, by_agent, rows = estimated("moa-ppo", steps=5, sees={"a": ["c"], "b": [], "c": ["a", "b"]})
    assert rows.moa.actions[:, 0].tolist() == rows.moa.next_actions[:, 0].tolist() == [-1] * 5
    assert (rows.influence_reward > 0).tolist() == [False, False, True, True, False]
    assert not by_agent["b"].influence_reward.any()


def test_an_agent_that_lists_nobody_at_the_reset_sees_all_until_it_does():
    class Dusk(Visits):
        def step(self, actions):
            return *super().step(actions)[:4], {"a": {"visible_agents": [] if self.time == 2 else None}}

    with collecting(config("moa-ppo", partial(Dusk, STAYS), *SMALL, steps=3)) as run:
        run.task.use(influence_estimator(run.policies))
        kept = run.keep("a")
        run.task.run(max_step=1)
    assert (kept[0].moa.actions[:, 0, 0] >= 0).tolist() == [True, True, False]


@pytest.mark.parametrize("seen", [["d"], [True, False, True], {"b": False}, "b", 2])
def test_visible_agents_that_are_not_names_are_refused(seen):
    with pytest.raises(ConfigError, match="visible_agents.*names among a, b, c"):
        estimated("moa-ppo", steps=2, sees=dict.fromkeys(STAYS, seen))


@torch.no_grad()
def step_by_step(model, fragment):
    """Each row's influence and cross-entropies, with one call of the model for each action that a might have taken."""
    rows, influences, errors = to_tensors(fragment), [], []
    for time in range(len(rows.obs)):
        if time % 5 == 0:
            state = {name: part[None] for name, part in model.initial_state().items()}
        inputs = {"obs": rows.obs[time], "others": rows.moa.actions[time]}
        outcomes = [model.remember(model.encode({**inputs, "own": torch.tensor([own])}), state) for own in (0, 1)]
        chances = np.array([[each[0].exp().tolist() for each in model(features)] for features, _ in outcomes])
        taken, own = rows.action[time].item(), rows.behaviour[time, 0].softmax(0).numpy()
        given, usual, state = chances[taken], np.tensordot(own, chances, 1), outcomes[taken][1]
        goes_on = [time % 5 < 2, 2 <= time % 5 < 4]
        influences.append((given * np.log(given / usual))[goes_on].sum())
        labels = rows.moa.next_actions[time, 0].tolist()
        errors += [-math.log(given[other, label]) for other, label in enumerate(labels) if label >= 0]
    return np.array(influences), errors


def test_the_reward_is_weighted_and_clipped_and_the_models_state_lasts_from_one_fragment_to_the_next():
    settings = ("policy.influence.weight=[[0, 0], [6, 2]]", "policy.influence.clip=0.1")
    policy, by_agent, _ = estimated("moa-impala", *settings, steps=3, fragments=3)
    influences = step_by_step(policy.model.other_agents, by_agent["a"])[0]
    assert influences[influences > 0].min() < 0.1 < influences.max()
    expected = np.repeat([1, 2, 2], 3) * influences.clip(max=0.1)
    assert by_agent["a"].influence_reward[:, 0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("algorithm", ["moa-a3c", "moa-ppo", "moa-impala"])
def test_each_algorithm_trains_on_the_shaped_reward_and_adds_the_models_loss(algorithm):
    settings = ["policy.model.memory=none", "policy.learn.moa_weight=3", "policy.influence.weight=10"]
    settings += ["policy.gae_lambda=0"] * (algorithm != "moa-impala")
    policy, by_agent, rows = estimated(algorithm, *settings, steps=7)
    influences, errors = step_by_step(policy.model.other_agents, by_agent["a"])
    shaped, batch = np.array([1, 5, 1, 1, 1, 1, 5]) + 10 * influences, to_tensors(rows)
    assert rows.reward == pytest.approx(shaped, abs=1e-4)
    if algorithm != "moa-impala":  # whose loss forms its own targets from `reward`
        following = policy.model.value(batch.next_obs).detach().numpy()
        assert rows.value_target == pytest.approx(shaped + following / 2, abs=1e-4)
    assert moa_loss(policy, batch)[0].item() == pytest.approx(np.mean(errors), abs=1e-5)
    own = policy.hooks.loss_fn(policy, batch).value - type(policy).__base__.hooks.loss_fn(policy, batch).value
    assert own.item() == pytest.approx(3 * np.mean(errors), abs=1e-4)


def test_a_pipeline_without_the_estimator_is_told_so():
    with collecting(cfg := config("moa-ppo", Visits, *SMALL)) as run:
        run.keep("a", "train_data", postprocessor(cfg, run.policies["a"]))
        with pytest.raises(WiringError, match="influence_estimator"):
            run.task.run(max_step=1)
