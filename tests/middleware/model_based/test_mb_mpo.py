import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import middleware as m
import treadle
from engine import ConfigError, ReplayBuffer, WiringError
from engine.data.batch import to_arrays
from engine.data.columns import Columns
from policies import MBMPOPolicy
from tests.helpers import config, episode, run
from tests.learning.checks import logged
from tests.recordings import cheap_enhancer, played
from treadle.envs import pendulum_reward

LINE, PUSH = spaces.Box(-100, 100, (1,)), spaces.Box(-0.1, 0.1, (1,))
TINY = "mb_mpo.model.max_updates=2", "mb_mpo.model.hidden_sizes=[4]", "mb_mpo.model.members=2", "mb_mpo.rollouts=3"


def position(obs, action, next_obs):
    return next_obs[:, 0]


def models_of(*assignments, end="truncated", **rules):
    """Real episodes count from 0 to 4, and pay where they arrive."""
    usual = "mb_mpo.horizon=5", "mb_mpo.starts=initial"
    cfg, buffer_ = config("mb-mpo", *TINY, *usual, *assignments, mb_mpo={"reward": position, **rules}), ReplayBuffer(99)
    for _ in range(3):
        buffer_.push(episode([1, 2, 3, 4], end, action=np.zeros((4, 1), np.float32)))
    policy = MBMPOPolicy(LINE, PUSH, cfg.policy, seed=0)
    return m.ModelTasks(cfg, buffer_, policy), policy, cfg


def imagined(models, policy, cfg):
    """Member i moves on by i + 1."""
    models.ensemble.step = lambda obs, action, members: (obs + np.float32(members + 1)[:, None], None)
    ctx = run(lambda ctx: None, m.dynamics_trainer(cfg, models), m.imagined_task_sampler(models, policy), env_step=12)
    assert (ctx.env_step, ctx.env_episode) == (12, 0)
    return to_arrays(ctx.train_data), ctx


def test_a_rollout_that_never_terminates_is_truncated_at_the_horizon_and_counts_no_real_step():
    models, policy, cfg = models_of()
    rows, ctx = imagined(models, policy, cfg)
    assert rows.truncated.tolist() == [False, False, False, False, True] * 12
    assert not rows.terminated.any()
    assert set(rows.discount) == {0.5}
    for task, member in enumerate(models.ensemble.elites):
        for step in (0, 1):
            own = (rows.task == task) & (rows.adaptation == step)
            assert rows.reward[own].tolist() == [(member + 1) * time for time in range(1, 6)] * 3
    assert ctx.metrics["mb_mpo/return_before"] == ctx.metrics["mb_mpo/return"] == [(15 + 30) / 2]


def test_the_rule_ends_rollouts_and_wins_over_the_horizon():
    models, policy, cfg = models_of("mb_mpo.horizon=4", end="terminated", terminated=lambda o, a, n: n[:, 0] >= 4)
    rows, _ = imagined(models, policy, cfg)
    assert sorted(rows.reward.tolist()) == sorted([1, 2, 3, 4, 2, 4] * 6)
    assert rows.terminated.tolist() == (rows.reward == 4).tolist() == (rows.discount == 0).tolist()
    assert not rows.truncated.any()


def test_rollouts_start_from_real_states_and_rules_get_clipped_actions():
    seen = []
    models, policy, cfg = models_of("mb_mpo.starts=visited", reward=lambda o, a, n: seen.append(a) or n[:, 0])
    rows, _ = imagined(models, policy, cfg)
    assert {0} < set(rows.obs[::5, 0]) <= {0, 1, 2, 3}
    assert abs(np.concatenate(seen)).max() == np.float32(0.1) < abs(rows.action).max()


def test_members_differ_and_each_acts_with_its_own_adapted_weights():
    models, policy, cfg = models_of("policy.learn.inner_learning_rate=0.5")
    stages = lambda ctx: None, m.dynamics_trainer(cfg, models), m.imagined_task_sampler(models, policy)
    batch = run(*stages, env_step=12).train_data
    assert len(set(models.ensemble.step(*np.zeros((2, 2, 1), np.float32), np.arange(2))[0].ravel())) == 2
    assert len(np.unique(to_arrays(batch).behaviour[::5], axis=0)) == 3  # the shared weights, and each task's
    assert policy.learn_on_batch(batch)["policy_loss"] == pytest.approx(0, abs=1e-5)


def train(*assignments, **overrides):
    short = "run.env_steps=100", "policy.collect.steps_per_env=5", "eval.episodes=1", "eval.max_episode_steps=2"
    return treadle.train("mb-mpo", *short, *cheap_enhancer("mb-mpo"), *assignments, progress=False, **overrides)


class Recorded(gym.Wrapper):
    def step(self, action):
        return *super().step(action)[:4], {"push": abs(action[0])}


@pytest.mark.parametrize("collectors", [0, 2])
def test_real_steps_are_taken_with_adapted_weights(collectors, workers):
    def pushes(rate):
        settings = f"policy.learn.inner_learning_rate={rate}", "policy.learn.learning_rate=0", "env.info_keys=[push]"
        result = train(*settings, f"run.collectors={collectors}", "run.log_every=1", env={"wrappers": [Recorded]})
        assert result.env_steps == 100
        return logged(result, "info/push")

    plain, adapting = pushes(0), pushes(0.5)
    assert plain[0] == adapting[0]  # there is no model yet
    assert plain[1] != adapting[1]


def test_pendulums_reward_is_pendulums():
    steps = Columns(played(gym.make("Pendulum-v1"), 1))
    found = pendulum_reward(steps.observations, steps.actions, steps.next_observations)
    assert found == pytest.approx(steps.rewards, abs=1e-4)


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("Set mb_mpo.reward=module:function", {"reward": None}),
        ("should be module:function", {"reward": "distance"}),
        ("should be a function", {"reward": "math:pi"}),
        (r"a finite number for each \(got float32 of shape \[12, 1\]", {"reward": lambda o, a, n: n}),
        ("a finite number", {"reward": lambda o, a, n: n[:, 0] * np.nan}),
        ("gets arrays of 12 rows.*raised ValueError", {"reward": lambda o, a, n: 1.0 if n[:, 0] > 0 else 0.0}),
        ("is Pendulum's", {"reward": pendulum_reward}),
        ("a bool for each", {"terminated": position}),
        ("Set mb_mpo.terminated", {"end": "terminated"}),
    ],
)
def test_a_missing_or_faulty_rule_is_named(message, settings):
    with pytest.raises(ConfigError, match=message):
        models_of(**settings)[0].fit()


def test_rules_that_real_rows_contradict_are_warned_of(said):
    models_of()[0].fit()
    assert said("") == []
    models_of(reward=lambda o, a, n: o[:, 0], terminated=lambda o, a, n: n[:, 0] > 2)[0].fit()
    assert (said("mb_mpo.terminated disagrees"), said("mb_mpo.reward disagrees")) == ([True, False], [False, True])


def test_a_learned_reward_is_the_models():
    models, _, _ = models_of("mb_mpo.model.max_updates=200", "mb_mpo.model.learning_rate=0.03", reward="learned")
    models.fit()
    assert models.imagine(None)[0].reward[::5] == pytest.approx([1] * 3, abs=0.2)


def test_saved_models_refuse_another_kind_of_reward():
    with pytest.raises(ConfigError, match="to or from learned"):
        models_of(reward="learned")[0].load_state_dict(models_of()[0].state_dict())


def test_the_replay_group_points_to_the_setting_that_counts():
    with pytest.raises(ConfigError, match="Set mb_mpo.replay_size"):
        config("mb-mpo", "replay.size=10")


def test_models_that_nothing_fits_or_fills_are_refused():
    models, policy, cfg = models_of()
    with pytest.raises(WiringError, match="dynamics_trainer"):
        run(m.imagined_task_sampler(models, policy))
    with pytest.raises(WiringError, match="data_pusher"):
        run(m.dynamics_trainer(cfg, models))
