import numpy as np
import pytest

from engine import ReplayBuffer, TreadleError, make_batch, task
from middleware import replay_sampler, termination_checker, trainer, update_loop
from policies import DQNPolicy
from tests.helpers import Counter, Spy, config, episode, listed, run


def stepping(count):
    return lambda ctx: setattr(ctx, "env_step", ctx.env_step + count)


@pytest.mark.parametrize(
    ("steps", "ratio", "warmup", "expected"),
    [
        (4, 0.5, 0, [2, 4, 6, 8, 10]),
        (1, 0.4, 0, [0, 0, 1, 1, 2]),
        (4, 1, 8, [0, 0, 4, 8, 12]),
        (2, 0.1, 0, [0] * 4 + [1]),
    ],
)
def test_the_loop_holds_the_update_ratio(steps, ratio, warmup, expected):
    cfg = config("dqn", f"policy.learn.updates_per_step={ratio}", f"policy.learn.warmup_steps={warmup}")
    rounds, totals = [], []
    run(stepping(steps), update_loop(cfg, rounds.append), lambda ctx: totals.append(len(rounds)), steps=5)
    assert totals == expected


def test_a_stage_in_the_loop_resumes_after_each_update_and_sees_its_exception():
    events = []

    def around(ctx):
        try:
            yield
        finally:
            events.append("after")

    def update(ctx):
        events.append("update")
        assert len(events) < 3, "second update"

    with pytest.raises(AssertionError, match="second update"):
        run(stepping(5), update_loop(config(), around, update))
    assert events == ["update", "after"] * 2


def test_each_epoch_uses_every_row_once_in_a_new_order():
    cfg, policy = config("ppo", "policy.learn.epochs=2", "policy.learn.batch_size=4"), Spy()
    ctx = run(trainer(cfg, policy), train_data=make_batch(episode(range(10))))
    first, second = (np.concatenate([batch.reward for batch in policy.batches[at : at + 3]]).tolist() for at in (0, 3))
    assert [len(batch.reward) for batch in policy.batches] == [4, 4, 2] * 2
    assert sorted(first) == sorted(second) == list(range(10))
    assert (first != second, ctx.train_iter) == (True, 6)


@pytest.mark.parametrize(
    ("rows", "size", "sizes"),
    [
        (62, 16, [16] * 4),
        (62, 24, [24, 24, 16]),  # as a whole fragment has
        (62, "null", [64]),
        (125, 32, [32] * 4),  # two collectors' fragments
        (64, 24, [24, 24, 16]),
        (58, 16, [16, 16, 16, 10]),  # too many would be repeated
    ],
)
def test_steps_spent_on_resets_are_made_up_for_with_rows_of_the_same_epoch(rows, size, sizes):
    shape = "env.num_envs=2", "policy.collect.steps_per_env=32", f"policy.learn.batch_size={size}"
    cfg, policy = config("ppo", "policy.learn.epochs=1", *shape), Spy()
    policy.trains_on = "fragments"
    run(trainer(cfg, policy), train_data=make_batch(episode(range(rows))))
    assert [len(batch.reward) for batch in policy.batches] == sizes
    uses = np.bincount(np.concatenate([batch.reward for batch in policy.batches]).astype(int), minlength=rows)
    assert set(uses) <= {1, 2}


def test_a_trainer_with_no_batch_does_nothing():
    ctx = run(trainer(config(), Spy()), train_data=None)
    assert (ctx.train_iter, ctx.train_output) == (0, None)


def prioritized_run(policy, steps, *assignments):
    cfg = config("dqn", "replay.prioritized=true", "replay.alpha=1", *assignments)
    buffer_ = ReplayBuffer(10)
    buffer_.push(episode([1, 9]))
    run(replay_sampler(cfg, buffer_), trainer(cfg, policy), steps=steps, env_step=5)


@pytest.mark.parametrize("half_beta", ["replay.beta=[[0, 0], [10, 1]]", "run.env_steps=30"])
def test_errors_flow_back_as_priorities(half_beta):
    policy = Spy(error_of=lambda batch: -batch.reward)
    prioritized_run(policy, 1000, half_beta)
    rows = [tuple(listed(batch, "reward", "weight")) for batch in policy.batches[100:]]
    assert np.mean([reward == 9 for reward, _ in rows]) == pytest.approx(0.9, abs=0.04)
    assert dict(rows) == pytest.approx({1: 1, 9: 1 / 3}, abs=1e-5)


def test_prioritized_replay_with_a_loss_that_gives_no_errors_is_refused():
    with pytest.raises(TreadleError, match="priorities="):
        prioritized_run(Spy(), steps=1)


def test_either_limit_ends_the_run():
    def updating(ctx):
        ctx.train_iter += 2

    def iterations(**limits):
        with task.start():
            task.use(stepping(4)).use(updating).use(termination_checker(**limits)).run()
            return task.ctx.total_step

    assert [iterations(max_env_step=9), iterations(max_env_step=99, max_train_iter=4)] == [3, 2]


def test_errors_reach_their_own_rows_when_a_stage_reorders_the_batch():
    cfg = config("dqn", "replay.prioritized=true", "replay.alpha=1", "policy.learn.batch_size=4")
    buffer_ = ReplayBuffer(4)
    buffer_.push(episode([1, 2, 4, 8]))

    def reverse(ctx):
        ctx.train_data = ctx.train_data.flip(0)

    run(replay_sampler(cfg, buffer_), reverse, trainer(cfg, Spy(error_of=lambda batch: batch.reward)), steps=30)
    assert listed(buffer_.gather(np.arange(4)), "weight") == pytest.approx([1, 0.5, 0.25, 0.125], abs=1e-5)


def test_a_run_that_ends_in_its_warm_up_says_so(said):
    run(stepping(4), update_loop(config("dqn", "policy.learn.warmup_steps=8"), print), steps=2)
    assert said("Nothing was trained") == [True]


@pytest.mark.parametrize("group", ["her.strategy=final", "reward_model.type=rnd"])
def test_a_group_of_settings_that_no_stage_uses_is_pointed_out(group, said):
    run(trainer(config("dqn", group), Spy()), train_data=None)
    assert said("but the pipeline has no") == [True]


def test_a_postprocessor_that_replay_would_skip_is_refused():
    cfg, buffer_ = config(), ReplayBuffer(4)
    buffer_.push(episode([1]))
    policy = DQNPolicy.with_updates(postprocess_fn=print)(Counter().observation_space, Counter.action_space)
    with pytest.raises(TreadleError, match="never calls DQNPolicy's postprocess_fn"):
        run(replay_sampler(cfg, buffer_), trainer(cfg, policy))
