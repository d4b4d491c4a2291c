"""Batches for a loss that runs along time. Each row's reward is its number."""

import numpy as np
import pytest

import treadle
from engine import ConfigError, ReplayBuffer, WiringError, checkpoint, make_batch, stage
from middleware import batch_accumulator, replay_sampler, trainer
from tests.helpers import Spy, config, episode, listed, run


def streams(start, *lengths):
    count = sum(lengths)
    return make_batch(episode(range(start, start + count), cut=np.isin(np.arange(count) + 1, np.cumsum(lengths))))


def pieces(batch):
    reward, cut = listed(batch, "reward", "cut")
    assert cut[-1]
    return [piece.tolist() for piece in np.split(np.array(reward), np.flatnonzero(cut)[:-1] + 1)]


def test_the_trainer_shuffles_whole_streams_and_cuts_where_a_minibatch_ends():
    cfg, policy, batch = (
        config("appo", "policy.learn.epochs=6", "policy.learn.batch_size=4"),
        Spy(),
        streams(0, 3, 3, 2),
    )
    policy.needs_order = True
    run(trainer(cfg, policy), train_data=batch)
    epochs = [pieces(first) + pieces(second) for first, second in zip(*[iter(policy.batches)] * 2, strict=True)]
    orders = {tuple(np.concatenate(epoch)) for epoch in epochs}
    assert len(orders) > 1
    for epoch in epochs:
        order = np.concatenate(epoch).tolist()
        assert sorted(order) == list(range(8))
        assert all(order[order.index(row) + 1] == row + 1 for row in (0, 1, 3, 4, 6))
        assert {piece[-1] for piece in epoch} == {2, 5, 7, order[3]}
    assert pieces(batch) == [[0, 1, 2], [3, 4, 5], [6, 7]]


def accumulator(size=4):
    return batch_accumulator(config("impala", f"policy.learn.batch_size={size}"))


def passed_on(middleware, *batches):
    given, seen = iter(batches), []

    def give(ctx):
        ctx.train_data = next(given)

    run(give, middleware, lambda ctx: seen.append(ctx.train_data), steps=len(batches))
    return [None if batch is None else pieces(batch) for batch in seen]


def test_rows_wait_for_a_full_batch_and_each_is_passed_on_once():
    assert passed_on(accumulator(), streams(0, 3), None, streams(3, 3), streams(6, 2), streams(8, 5, 4)) == [
        None,
        None,
        [[0, 1, 2], [3]],
        [[4, 5], [6, 7]],
        [[8, 9, 10, 11, 12], [13, 14, 15]],
    ]


def test_held_rows_survive_a_checkpoint(tmp_path):
    original, restored = accumulator(), accumulator()
    passed_on(original, streams(0, 6))
    restored.load_state_dict(checkpoint.load(checkpoint.save(tmp_path, 0, original.state_dict())))
    assert passed_on(restored, streams(6, 2)) == [[[4, 5], [6, 7]]]


@pytest.mark.parametrize(("preset", "updates"), [("impala", 3), ("appo", 6)])
@pytest.mark.parametrize("steps_per_env", [7, 175])
def test_the_recipe_trains_on_full_batches_whatever_the_rollout(preset, updates, steps_per_env):
    sizes = ("env.num_envs=1", f"policy.collect.steps_per_env={steps_per_env}", "policy.learn.batch_size=50")
    result = treadle.train(preset, *sizes, "run.collectors=0", "run.env_steps=175", "eval.episodes=1", progress=False)
    assert (result.env_steps, result.updates) == (175, updates)


def test_a_run_too_short_for_one_batch_says_so(said):
    passed_on(accumulator(), streams(0, 3))
    assert said("Nothing was trained") == [True]


def test_misuse_is_refused():
    with pytest.raises(ConfigError, match="policy.learn.batch_size"):
        batch_accumulator(config("a2c"))
    with pytest.raises(WiringError, match="Put postprocessor"):
        run(accumulator())
    with pytest.raises(WiringError, match="from replay_sampler"):
        run(replay_sampler(config(), ReplayBuffer(4)), accumulator())
    with pytest.raises(WiringError, match="Put it before trainer"):
        run(stage(writes=["train_data"])(lambda ctx: None), trainer(config("impala"), Spy()), accumulator())
