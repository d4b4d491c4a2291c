import sys

import numpy as np
import pytest

from engine import ConfigError, make_envs, task
from engine.data.batch import to_arrays
from middleware import EpisodeCollector, StepCollector, exploration_schedule
from middleware.collect.agent_rollout import rollout_of
from policies import DQNPolicy, PPOPolicy
from tests.helpers import Spy, config, counters, listed, run


def test_fragments_are_time_by_environment_and_carry_on():
    cfg, seen = config("dqn", "policy.collect.steps_per_env=2"), []
    ctx = run(StepCollector(cfg, Spy(), counters(cfg, 3, 9)), lambda ctx: seen.append(ctx.trajectories), steps=2)
    assert [listed(batch, "obs") for batch in seen] == [[[0, 0], [1, 1]], [[2, 2], [0, 3]]]
    assert (ctx.env_step, ctx.env_episode) == (8, 1)


def test_an_episode_collector_keeps_unfinished_episodes():
    cfg, seen = config("pg", "policy.collect.episodes=1"), []
    run(EpisodeCollector(cfg, Spy(), counters(cfg, 2, 5)), lambda ctx: seen.append(ctx.episodes), steps=3)
    assert [listed(batch, "obs") for batch in seen] == [[0, 1], [0, 1], [0, 1, 2, 3, 4]]


def test_episodes_that_end_together_wait_their_turn():
    cfg, seen = config("pg", "policy.collect.episodes=1"), []
    run(EpisodeCollector(cfg, Spy(), counters(cfg, 2, 2)), lambda ctx: seen.append(ctx.env_step), steps=3)
    assert seen == [4, 4, 8]


def test_episodes_are_padded_and_counted_in_steps():
    cfg = config("pg", "policy.collect.steps_per_env=2")
    batch = run(EpisodeCollector(cfg, Spy(), counters(cfg, 2, 3))).episodes
    assert listed(batch, "reward", "valid") == [[[1, 2, 0], [1, 2, 3]], [[True, True, False], [True] * 3]]


def test_an_episode_that_never_ends_is_an_error_and_no_hang():
    cfg = config("pg")
    with pytest.raises(ConfigError, match="over 100,000 steps"):
        run(EpisodeCollector(cfg, Spy(), counters(cfg, -1)))


def test_exploration_follows_the_policys_schedule_unless_a_stage_overrides_it():
    cfg = config("dqn", "policy.collect.steps_per_env=5", "policy.explore.epsilon=[[0, 1], [10, 0]]")
    envs = make_envs(cfg)
    policy = DQNPolicy(envs.observation_space, envs.action_space, cfg.policy)
    assert run(StepCollector(cfg, policy, envs), steps=2).metrics["collect/epsilon"] == [0.5]
    spy = Spy()
    run(exploration_schedule(epsilon=[[0, 0.2], [10, 0.4]]), StepCollector(cfg, spy, envs), steps=2)
    assert [each["epsilon"] for each in spy.explorations] == pytest.approx([0.2] * 5 + [0.3] * 5)


def test_recurrent_state_is_recorded_and_resets_only_where_an_episode_ended():
    class Summing(Spy):
        def get_initial_state(self):
            return {"h": np.zeros(1, np.float32)}

        def compute_actions(self, obs, state, prev_action, prev_reward, explore):
            return np.ones(len(obs), np.int64), {"h": state["h"] + obs + 1}, {"was": prev_reward + 10 * prev_action}

    cfg = config("dqn", "policy.collect.steps_per_env=4")
    batch = to_arrays(run(StepCollector(cfg, Summing(), counters(cfg, 2, 9))).trajectories)
    assert batch.state_in.h[..., 0].T.tolist() == [[0, 1, 0, 1], [0, 1, 3, 6]]
    assert batch.was.T.tolist() == [[0, 11, 0, 11], [0, 11, 12, 13]]


def test_a_vector_environment_runs_no_python_for_a_copy_or_an_episode():
    def calls_and_episodes(copies):
        settings = "env.id=gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv", f"env.num_envs={copies}"
        cfg, events = config("ppo", *settings, "run.compile=false"), []
        with task.start(cfg, out=None):
            envs = make_envs(cfg)
            rollout = rollout_of(PPOPolicy(envs.observation_space, envs.action_space, cfg.policy), envs)
            rollout.collect(30, {})  # by now some episode ends in every step
            sys.setprofile(lambda frame, event, argument: events.append(event))
            try:
                episodes = len(rollout.collect(20, {}).figures["return"])
            finally:
                sys.setprofile(None)
        return events.count("call"), episodes

    (few_calls, few), (many_calls, many) = calls_and_episodes(400), calls_and_episodes(2000)
    assert many - few > 1000
    assert many_calls - few_calls < 100  # the garbage collector may run some
