import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

import middleware as m
from engine import ConfigError, WiringError, load_dataset
from engine.checkpoint import weights_sha256
from policies import A2CPolicy
from policies.losses.self_imitation import self_imitation_loss
from tests.helpers import Counter, config, counters, episode, fragment, joined, run
from tests.policies.recipes import brief, briefly_trained
from tests.recordings import played, saved
from treadle import load_config


def policy_valuing(value, cfg):
    policy = A2CPolicy(spaces.Box(0, 1000, (1,)), spaces.Discrete(2), cfg.policy, seed=0)
    set_value(policy, value)
    return policy


@torch.no_grad()
def set_value(policy, value):
    policy.model.critic.layers[-1].weight.zero_()
    policy.model.critic.layers[-1].bias.fill_(value)


def stored(stage, name):
    """By observation."""
    slots = stage.buffer.rings.slots_at((np.arange(len(stage.buffer)) + 0.5) / len(stage.buffer))
    rows = {**stage.buffer.gather(slots), "priority": stage.buffer._tree.masses[slots]}
    return dict(zip(rows["obs"].ravel().tolist(), rows[name].ravel().round(4).tolist(), strict=True))


def test_the_loss_by_hand():
    log_prob, value = torch.tensor([-1.0, -1.0], requires_grad=True), torch.tensor([1.0, 5.0], requires_grad=True)
    losses, advantage = self_imitation_loss(log_prob, value, torch.tensor([3.0, 3.0]), 0.01)
    losses.sum().backward()
    assert (losses.tolist(), advantage.tolist()) == (pytest.approx([2.02, 0]), [2, 0])
    assert (log_prob.grad.tolist(), value.grad.tolist()) == ([-2, 0], pytest.approx([-0.02, 0]))


def test_returns_span_fragments_and_only_a_time_limit_bootstraps():
    cfg = config("sil")
    stage = m.self_imitation_trainer(cfg, policy_valuing(2, cfg))
    run(stage, trajectories=fragment(episode([1, 2]), episode([1, 2], start=10)), train_output=None)
    assert len(stage.buffer) == 0
    ends = joined(episode([4], "terminated", 2), episode([9])), joined(episode([4], "truncated", 12), episode([9]))
    run(stage, trajectories=fragment(*ends), train_output=None)
    assert stored(stage, "reward") == {0: 3, 1: 4, 2: 4, 10: 3, 11: 4, 12: 4}
    assert stored(stage, "next_obs") == {0: 3, 1: 3, 2: 3, 10: 13, 11: 13, 12: 13}
    assert stored(stage, "priority") == {0: 1, 1: 2, 2: 2, 10: 1.25, 11: 2.5, 12: 3}


def test_collectors_keep_their_episodes_apart_and_a_restart_drops_one():
    cfg = config("sil")
    stage = m.self_imitation_trainer(cfg, policy_valuing(0, cfg))
    for stream, rows in enumerate([episode([1]), episode([8], start=10), episode([8], start=20)]):
        run(stage, trajectories=fragment({**rows, "stream": np.array([stream])}), train_output=None)
    for stream in range(3):
        last = episode([2], "terminated", 10 * stream + 1, stream=np.array([stream]), restarted=np.array([stream == 2]))
        run(stage, trajectories=fragment(last), train_output=None)
    assert stored(stage, "reward") == {0: 2, 1: 2, 10: 9, 11: 2, 21: 2}


def test_a_row_that_was_overrated_gets_a_fresh_priority():
    cfg = config("sil", "policy.learn.learning_rate=0", "sil.updates=1", "sil.batch_size=2")
    policy = policy_valuing(5, cfg)
    stage = m.self_imitation_trainer(cfg, policy)
    run(stage, trajectories=fragment(episode([1], "terminated"), episode([9], "terminated", 10)), train_output={})
    assert stored(stage, "priority") == {0: 0, 10: 4}
    set_value(policy, 0)
    run(stage, trajectories=fragment(episode([0], start=20)), train_output={})
    assert stored(stage, "priority") == {0: 1, 10: 9}


def test_preloaded_episodes_are_imitated_and_logged():
    cfg = config("sil", "sil.updates=1", "sil.weight=2", "sil.value_weight=0")
    policy = policy_valuing(0, cfg)
    stage = m.self_imitation_trainer(cfg, policy, load_dataset(saved(played(Counter(1), 1, lambda obs: 1)), policy))
    seen = {}
    run(stage, lambda ctx: seen.update(ctx.metrics), trajectories=fragment(episode([0])), train_output={})
    assert seen["sil/loss"] == pytest.approx([2 * math.log(2)], rel=0.01)  # the policy starts nearly even
    assert policy.compute_actions(np.zeros((1, 1), np.float32), explore=False)[0] == [1]


@pytest.mark.parametrize("collector", [m.StepCollector, m.EpisodeCollector])
def test_it_imitates_a_reward_models_rewards_and_must_follow_the_trainer(collector):
    cfg = config("sil", "policy.collect.steps_per_env=2")
    policy = policy_valuing(0, cfg)
    stage, learn = m.self_imitation_trainer(cfg, policy), [m.postprocessor(cfg, policy), m.trainer(cfg, policy)]
    bonus = m.reward_estimator(cfg, lambda batch: torch.full_like(batch.reward, 10), weight=1)
    run(collector(cfg, policy, counters(cfg, 2)), bonus, *learn, stage)
    assert stored(stage, "reward") == {0: 17, 1: 12}
    with pytest.raises(WiringError, match="after the trainer"):
        run(m.StepCollector(cfg, policy, counters(cfg, 2)), stage, *learn)


def test_each_setting_takes_effect_and_no_weight_is_plain_training():
    def weights(preset, *assignments):
        cfg = brief(preset, "policy.model.hidden_sizes=[4]", *assignments)
        return weights_sha256(briefly_trained(cfg, lambda: Counter(7))[0].get_weights())

    changes = ["updates=4", "updates=1", "batch_size=9", "size=5", "weight=0.1", "value_weight=1", "alpha=0"]
    outcomes = [weights("a2c"), *(weights("a2c", f"sil.{change}") for change in changes)]
    assert len(set(outcomes)) == len(outcomes)
    assert weights("ppo", "sil.weight=0") == weights("ppo") != weights("ppo", "sil.weight=1")


def test_a_reward_models_demonstrations_are_preloaded_only_on_request():
    gail = "data.source=demos.npz", "reward_model.type=gail"
    given = [gail[:1], gail, (*gail, "sil.preload=true")]
    assert [bool(load_config("sil", *each).sil.preload) for each in given] == [True, False, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("dqn sil.updates=1", "sil works with a2c or ppo"),
        ("a3c sil.updates=1", "not with a3c"),
        ("sil sil.update=1", "Did you mean 'updates'"),
        ("sil sil.preload=true", "Set data.source"),
        ("sil sil.preload=false data.source=demos.npz", "data.source would have no effect"),
        ("sil policy.model.memory=gru", "recurrent"),
        ("ppo sil.updates=1 policy.bonus_head.env_weight=1", "bonus_head"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ConfigError, match=message):
        briefly_trained(brief(*settings.split()), Counter)
