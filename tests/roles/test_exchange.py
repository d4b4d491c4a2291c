"""What crosses between real processes, and when."""

import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import middleware as m
import treadle
from engine import Columns, Context, ReplayBuffer, Role, TreadleError, make_envs, stage, task
from engine.data.batch import to_arrays
from engine.runner.context import peek
from middleware.exchange.merging import merge_field
from policies import PPOPolicy
from tests.helpers import Counter, Spy, config
from tests.roles.parts import die


class Versioned(Spy):
    """Its one weight is its number of updates, which it records as it acts."""

    weight = 0

    def compute_actions(self, obs, *args, **kwargs):
        return np.zeros(len(obs), np.int64), None, {"acted": np.full(len(obs), self.weight)}

    def get_weights(self):
        return {"weight": torch.tensor(self.weight)}

    def set_weights(self, weights):
        self.weight = int(weights["weight"])


def run_stages(cfg, stages, steps, **fields):
    """Returns each iteration's context in the lead. `stages(cfg)` is called in every process."""
    seen = []

    @stage(roles=[Role.LEARNER], reads=["trajectories"])
    def look(ctx):
        seen.append(Context(**{**vars(ctx), "logged": dict(ctx.metrics)}))

    with task.start(cfg, Context(**fields)):
        for each in [*stages(cfg), look]:
            task.use(each)
        task.run(max_step=steps)
    return seen


def in_roles(cfg, stages, steps, fields=None, **roles):
    return treadle.run(partial(run_stages, cfg, stages, steps, **fields or {}), **roles)


def test_each_environment_and_collector_has_its_own_repeatable_randomness():
    def stages(cfg):
        envs = make_envs(cfg)
        policy = PPOPolicy(envs.observation_space, envs.action_space, cfg.policy)
        return m.ModelExchanger(policy), m.StepCollector(cfg, policy, envs), m.ContextExchanger()

    cfg = config("ppo", "env.num_envs=2", "policy.collect.steps_per_env=200")
    (first,), (again,) = (in_roles(cfg, stages, 1, collectors=2) for _ in range(2))
    rows = to_arrays(first.trajectories)
    starts = [*rows.obs[0, :, 0], *rows.obs[1:, :, 0][rows.terminated[:-1]]]
    assert len(set(starts)) == len(starts) > 8
    assert len({actions.tobytes() for actions in rows.action.T}) == 4
    assert (first.env_step, first.env_episode, rows.stream[0].tolist()) == (800, len(starts) - 4, [0, 1, 2, 3])
    assert len(first.logged["collect/return"]) == first.env_episode
    np.testing.assert_array_equal(rows.obs, again.trajectories.obs)
    alone = run_stages(cfg, stages, 1)[0].trajectories
    np.testing.assert_array_equal(rows.obs[0, :2], alone.obs[0])  # environments are seeded by their global index


def test_a_slow_learner_sees_bounded_lag_and_no_queue_grows():
    def stages(cfg):
        policy = Versioned()

        @stage(roles=[Role.COLLECTOR])
        def tally(ctx):
            with Path("collected").open("a") as file:
                file.write(".")

        @stage(roles=[Role.LEARNER], writes=["ahead"])
        def train(ctx):
            time.sleep(0.01)
            ctx.ahead = Path("collected").stat().st_size - (ctx.total_step + 1)
            ctx.train_iter = policy.weight = policy.weight + 1

        return (
            m.ModelExchanger(policy),
            m.StepCollector(cfg, policy, make_envs(cfg)),
            tally,
            m.ContextExchanger(),
            train,
        )

    seen = in_roles(config("dqn", "run.queue=3"), stages, 150, collectors=2)
    acted = [int(ctx.trajectories.acted[0, 0]) for ctx in seen]
    lags = [ctx.logged["policy_lag"][0] for ctx in seen]
    assert lags == [version - then for version, then in enumerate(acted)]
    assert max(ctx.ahead for ctx in seen) == 2 * 3
    assert 4 <= np.median(lags[-50:]) <= 2 * 3
    assert {int(ctx.trajectories.stream[0, 0]) for ctx, then in zip(seen, acted, strict=True) if then > 100} == {0, 1}


def test_in_lockstep_every_rollout_is_from_the_present_weights_and_own_fields_cross_both_ways():
    def stages(cfg):
        policy = Versioned()

        @stage(roles=[Role.LEARNER], writes=["level"])
        def teach(ctx):
            ctx.level = {"number": 10 * ctx.total_step}

        @stage(roles=[Role.COLLECTOR], reads=["level"], writes=["marks"])
        def sit(ctx):
            ctx.marks = [ctx.level["number"] + task.router.index]

        def undeclared(ctx):
            if task.has_role(Role.COLLECTOR):
                ctx.node = task.router.node_id

        @stage(roles=[Role.LEARNER], reads=["marks"])
        def train(ctx):
            ctx.train_iter = policy.weight = policy.weight + 1

        collect = m.StepCollector(cfg, policy, make_envs(cfg))
        up = m.ContextExchanger(fields=["node"])
        return teach, m.ContextExchanger(), sit, collect, undeclared, up, train, m.ModelExchanger(policy)

    seen = in_roles(config("dqn", "run.lockstep=true"), stages, 3, collectors=2)
    assert [ctx.trajectories.acted.unique().tolist() for ctx in seen] == [[0], [1], [2]]
    assert [(ctx.marks, ctx.node) for ctx in seen] == [([0, 1], 1.5), ([10, 11], 1.5), ([20, 21], 1.5)]


def test_fragments_cross_with_their_edits_and_become_a_batch_only_when_read():
    def stages(cfg):
        @stage(roles=[Role.COLLECTOR], reads=["trajectories"])
        def pay_more(ctx):
            if ctx.total_step and task.router.index:
                ctx.trajectories.reward.add_(1)

        @stage(roles=[Role.LEARNER], writes=["arrived"])
        def glance(ctx):
            ctx.arrived = type(peek(ctx, "trajectories"))

        policy = Versioned()
        collect = m.StepCollector(cfg, policy, make_envs(cfg))
        return m.ModelExchanger(policy), collect, pay_more, m.ContextExchanger(), glance

    seen = in_roles(config("dqn", "run.lockstep=true"), stages, 2, collectors=2)
    assert [ctx.trajectories.reward[0].tolist() for ctx in seen] == [[1, 1], [1, 2]]
    assert {ctx.arrived for ctx in seen} == {Columns}


def test_an_edit_after_the_exchanger_does_not_cross():
    def stages(cfg):
        @stage(roles=[Role.COLLECTOR], writes=["marks"])
        def mark(ctx):
            ctx.marks = {"list": [1], "array": np.ones(1)}

        def in_every_process(ctx):
            ctx.trajectories.reward.add_(100)
            ctx.marks["list"].append(2)
            ctx.marks["array"] += 1

        policy = Versioned()
        collect = m.StepCollector(cfg, policy, make_envs(cfg))
        return m.ModelExchanger(policy), collect, mark, m.ContextExchanger(), in_every_process

    (ctx,) = in_roles(config("dqn"), stages, 1, collectors=1)
    assert (ctx.trajectories.reward.unique().tolist(), ctx.marks) == ([101], {"list": [1, 2], "array": 2})


@pytest.mark.parametrize("name", ["trajectories", "episodes", "own"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_column_that_only_some_collectors_have_is_refused(name, order):
    plain = Columns(reward=np.ones((2, 1)))
    with pytest.raises(TreadleError, match=f"ctx.{name} cannot be joined: only some of them have 'extra'"):
        merge_field(name, [plain, Columns(plain, extra=plain.reward)][::order])


def test_episodes_in_plain_dicts_are_padded_into_one_batch():
    joined = merge_field("episodes", [{"reward": torch.ones(1, length)} for length in (1, 2)])
    assert joined.reward.tolist() == [[1, 0], [1, 1]]


class Numbered(Counter):
    """Counts from 0 in one long episode, paying the count plus 1000 for each of its collector's index and restarts."""

    def __init__(self):
        super().__init__(length=900)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        router = task.router
        if (router.index, router.restarts, reward) == (1, 0, 10):
            die()
        return obs, reward + 1000 * (router.index + router.restarts), *rest


@pytest.mark.parametrize("fold", ["before the exchanger", "before replay"])
def test_n_step_rows_never_mix_collectors_or_reach_across_a_restart(fold):
    buffer_ = ReplayBuffer(10**6)

    def stages(cfg):
        policy = Spy()

        @stage(roles=[Role.LEARNER], reads=["trajectories"])
        def until_restarted(ctx):
            time.sleep(0.01)
            task.finish = ctx.trajectories is not None and bool(ctx.trajectories.nstep_reward[..., 0].max() > 2008)

        middle = [m.nstep_reward_enhancer(cfg), m.ContextExchanger()][:: 1 if fold == "before the exchanger" else -1]
        collect = m.StepCollector(cfg, policy, make_envs(cfg, env=Numbered))
        return m.ModelExchanger(policy), collect, *middle, m.data_pusher(cfg, buffer_), until_restarted

    in_roles(config("dqn", "policy.nstep=3"), stages, None, collectors=2)
    slots = buffer_.rings.slots_at((np.arange(len(buffer_)) + 0.5) / len(buffer_))
    rows = buffer_.gather(slots)
    rewards, real = rows.nstep_reward, rows.nstep_reward > 0
    assert ((rewards == rewards[:, :1] + np.arange(3)) | ~real).all()
    assert (rows.next_obs[:, 0] == rows.obs[:, 0] + real.sum(1)).all()
    assert set(zip(buffer_.rings.stream[slots], rewards[:, 0] // 1000, strict=True)) == {(0, 0), (1, 1), (1, 2)}


def test_whole_episodes_of_unequal_lengths_are_joined():
    def main():
        cfg, policy, seen = config("pg", "policy.collect.episodes=1", "run.lockstep=true"), Spy(), []
        with task.start(cfg):
            task.use(m.ModelExchanger(policy))
            task.use(m.EpisodeCollector(cfg, policy, make_envs(cfg, env=lambda: Counter(2 + task.router.index))))
            task.use(m.ContextExchanger())
            task.use(lambda ctx: seen.append(ctx.episodes))
            task.run(max_step=1)
            task.run(max_step=1)  # the workers are still there
        return to_arrays(seen[1])

    episodes = treadle.run(main, collectors=2)
    assert (episodes.reward.tolist(), episodes.valid.sum(1).tolist()) == ([[1, 2, 0], [1, 2, 3]], [2, 3])
