import random
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from engine import ConfigError, ReplayBuffer, checkpoint, make_envs, task
from engine.data.batch import to_arrays
from engine.data.columns import leaves
from engine.envs import restore
from middleware import EpisodeCollector, StepCollector, data_pusher, nstep_reward_enhancer
from tests.helpers import Counter, Spy, config, listed, run


class Remembering(Spy):
    """Its action depends on everything that it has seen, done and been paid in the episode."""

    def __init__(self, action_space):
        self.space = action_space

    def get_initial_state(self):
        return {"h": np.zeros(1)}

    def compute_actions(self, obs, state, prev_action, prev_reward, explore):
        seen = [part for _, part in leaves(obs)] + [state["h"], prev_action, prev_reward]
        h = np.sin(1 + 7 * sum(part.reshape(len(part), -1).sum(1, keepdims=True, dtype=float) for part in seen))
        discrete = isinstance(self.space, spaces.Discrete)
        return (np.abs(h[:, 0] * 1000).astype(int) % self.space.n if discrete else np.float32(3 * h)), {"h": h}, {}


def through_a_checkpoint(state):
    return checkpoint.load(checkpoint.save(Path(mkdtemp(dir=".")), 0, state))


def collected(collector, cfg, env, iterations, saved=None):
    """Each iteration's columns and metrics, and the state before the first iteration and after each."""
    with task.start():
        envs = make_envs(cfg, env=env)
        stage, batches = collector(cfg, Remembering(envs.action_space), envs), []
        if saved is not None:
            for part, state in zip((envs, stage), through_a_checkpoint(saved), strict=True):
                part.load_state_dict(state)
        states = [(envs.state_dict(), stage.state_dict())]
        for _ in range(iterations):
            ctx = run(stage)
            batch = to_arrays(ctx.trajectories if collector is StepCollector else ctx.episodes)
            batches.append({path: column.tolist() for path, column in leaves(batch)} | ctx.metrics)
            states.append((envs.state_dict(), stage.state_dict()))
    return batches, states


def assert_goes_on_exactly(*assignments, env=None, collector=StepCollector, stops=range(7)):
    amount = "steps_per_env=3" if collector is StepCollector else "episodes=1"
    cfg = config("dqn", "env.num_envs=2", f"policy.collect.{amount}", *assignments)
    whole, states = collected(collector, cfg, env, 8)
    for stop in stops:
        rest, later = collected(collector, cfg, env, 8 - stop, states[stop])
        assert rest == whole[stop:]
    assert collected(collector, cfg, env, 1, later[0])[0] == whole[stop : stop + 1]  # saved again before any step
    assert collected(collector, cfg, env, 1, later[1])[0] == whole[stop + 1 : stop + 2]


@pytest.mark.parametrize("collector", [StepCollector, EpisodeCollector])
@pytest.mark.parametrize(("name", "limit"), [("CartPole-v1", 12), ("Pendulum-v1", 5), ("Blackjack-v1", 9)])
def test_collection_goes_on_exactly(collector, name, limit, said):
    assert_goes_on_exactly(f"env.id={name}", f"env.kwargs.max_episode_steps={limit}", collector=collector)
    assert said("") == []


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_sync_vector_environment_goes_on_exactly(mode):
    members = [partial(gym.make, "CartPole-v1", max_episode_steps=limit) for limit in (3, 5)]
    assert_goes_on_exactly(env=lambda: SyncVectorEnv(members, autoreset_mode=mode))


class Drifting(gym.Env):
    """Adds its actions to a start that `draw` gives, and spoils the array that each comes in."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-9, 9, (1,))

    def __init__(self, draw=lambda: 0.0):
        self.draw = draw

    def reset(self, *, seed=None, options=None):
        self.position, self.steps = np.float32([self.draw()]), 0
        return self.position, {}

    def step(self, action):
        self.position, self.steps = self.position + action + self.draw(), self.steps + 1
        action[:] = 0
        return self.position, 1.0, False, self.steps == 5, {}


def test_an_environment_may_ignore_its_seed_and_change_its_actions():
    assert_goes_on_exactly(env=Drifting)


def test_an_episode_of_dict_actions_is_played_again():
    class InParts(Drifting):
        action_space = spaces.Dict(push=Drifting.action_space, gear=spaces.Tuple([spaces.Discrete(3)]))

        def step(self, action):
            action["push"] *= action["gear"][0]
            return super().step(action["push"])

    first, second = (restore.ReplayableMember(InParts()) for _ in range(2))
    first.reset(seed=0)
    for gear in (1, 2):
        first.step({"push": np.float32([3]), "gear": (gear,)})
    second.saved_episode = through_a_checkpoint(first.episode())
    assert (second.replay(), second.unwrapped.position.tolist()) == (None, [9])


def test_environments_in_processes_go_on_exactly_even_on_the_global_generators():
    class Noisy(gym.ObservationWrapper):  # local, so that the workers need not import this module and torch
        def observation(self, observation):
            return observation + np.float32(random.random() + np.random.random())

    cfg = config("dqn", "env.subprocess=true", "policy.collect.steps_per_env=7")
    make = lambda: Noisy(gym.make("CartPole-v1", max_episode_steps=5))  # noqa: E731
    whole, states = collected(StepCollector, cfg, make, 3)
    assert collected(StepCollector, cfg, make, 2, states[1])[0] == whole[1:]


def test_state_before_the_first_step_starts_nothing():
    built = []
    cfg = config("dqn", "env.num_envs=3")
    _, states = collected(StepCollector, cfg, lambda: built.append(1) or Counter(), 0)
    collected(StepCollector, cfg, lambda: built.append(1) or Counter(), 0, states[0])
    assert len(built) == 2


def test_evaluation_keeps_its_chain_of_seeds_and_no_episodes():
    first, second = (make_envs(config(), evaluation=True) for _ in range(2))
    first.reset()
    first.step(np.zeros(first.num_envs, int))
    assert "episodes" not in first.state_dict()
    second.load_state_dict(through_a_checkpoint(first.state_dict()))
    assert second.reset().tolist() == first.reset().tolist()


class Secretive(Counter):
    """Draws from a global generator something that it does not show."""

    def reset(self, **options):
        self.secret = random.random()
        return super().reset(**options)


class Fussy(Drifting):
    def __init__(self, lives):
        super().__init__()
        self.lives = lives

    def step(self, action):
        if not next(self.lives, True):
            raise RuntimeError("not that")
        return super().step(action)


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (partial(Drifting, np.random.default_rng(0).random), "gave another result"),
        (partial(Secretive, 9), "draws from `random`"),
        (partial(Fussy, iter([True] * 2 + [False])), "raised RuntimeError('not that')"),
        (lambda: gym.make_vec("CartPole-v1", 1), "cannot be played again"),
        (partial(Counter, 9), "over 1 steps long"),
    ],
)
def test_what_cannot_be_verified_is_said_once_and_starts_anew(env, reason, said, monkeypatch):
    if "steps long" in reason:
        monkeypatch.setattr(restore, "LONGEST_LOG", 1)
    cfg = config("dqn", "policy.collect.steps_per_env=2")
    _, states = collected(StepCollector, cfg, env, 1)
    batches, later = collected(StepCollector, cfg, env, 2, states[1])
    assert said(reason) == [True]
    assert [batch["restarted",] for batch in batches] == [[[True], [False]], [[False], [False]]]
    assert batches[0]["state_in", "h"][0] == [[0]]
    assert later[1][1]["rollout"]["lengths"] == [2]
    assert len({state[0]["seed"] for state in (*states, later[1])}) == 3


def test_an_episode_collector_drops_what_was_cut_and_keeps_what_was_ready():
    cfg = config("pg", "env.num_envs=3", "policy.collect.episodes=1")

    def make(lengths):
        return lambda: Secretive(next(lengths))

    _, states = collected(EpisodeCollector, cfg, make(iter([2, 2, 3])), 1)
    batches, _ = collected(EpisodeCollector, cfg, make(iter([2, 2, 3])), 4, states[1])
    assert [batch["reward",] for batch in batches] == [[[1, 2]]] * 3 + [[[1, 2, 3]]]
    assert "collect/return" not in batches[0]


@pytest.mark.parametrize("fold_first", [False, True])
def test_no_window_joins_a_cut_episode_to_the_next(fold_first):
    cfg, buffer_ = config("dqn", "policy.collect.steps_per_env=2", "policy.nstep=3"), ReplayBuffer(20)
    later = [*[nstep_reward_enhancer(cfg)] * fold_first, data_pusher(cfg, buffer_)]
    envs = make_envs(cfg, env=partial(Secretive, 9))
    collector = StepCollector(cfg, Spy(), envs)
    run(collector, *later)
    for part in (envs, collector):
        part.load_state_dict(part.state_dict())
    run(collector, *later, steps=2)
    if fold_first:
        assert listed(buffer_.gather(np.arange(3)), "nstep_reward") == [[1, 2, 0], [2, 0, 0], [1, 2, 3]]
    else:
        assert buffer_.gather(np.arange(3), 3)["valid"].sum(axis=1).tolist() == [2, 1, 3]


def test_the_number_of_environments_cannot_change():
    envs = make_envs(config())
    envs.reset()
    with pytest.raises(ConfigError, match="saved with env.num_envs=1"):
        make_envs(config("dqn", "env.num_envs=2")).load_state_dict(envs.state_dict())


@pytest.mark.parametrize("fold_first", [False, True])
def test_replay_cuts_an_episode_even_where_the_next_begins_with_its_last_observation(fold_first):
    cfg, buffer_ = config("dqn", "policy.collect.steps_per_env=2"), ReplayBuffer(20)
    later = [*[nstep_reward_enhancer(cfg)] * fold_first, data_pusher(cfg, buffer_)]
    envs = make_envs(cfg, env=lambda: gym.wrappers.TransformObservation(Secretive(9), np.zeros_like, None))
    collector = StepCollector(cfg, Spy(), envs)
    run(collector, *later)
    for part in (envs, collector):
        part.load_state_dict(part.state_dict())
    run(collector, *later, steps=2)
    assert buffer_.rings.episode_span(np.arange(6))[1].tolist() == [1, 0, 3, 2, 1, 0]
