import numpy as np
import pytest

from engine import Context, ReplayBuffer, WiringError, make_batch
from middleware import (
    EpisodeCollector,
    StepCollector,
    data_pusher,
    nstep_reward_enhancer,
    replay_sampler,
    trainer,
    update_loop,
)
from tests.helpers import Spy, config, counters, episode, fragment, joined, listed, run

THREE_STEP = ("dqn", "policy.nstep=3")


def test_every_column_of_a_folded_row():
    rows = joined(episode([1, 2, 4], "terminated"), episode([100, 200], start=10))
    ctx = Context(trajectories=fragment(rows))
    nstep_reward_enhancer(config(*THREE_STEP))(ctx)
    assert listed(ctx.trajectories, "nstep_reward") == [[1, 2, 4], [2, 4, 0], [4, 0, 0]]
    assert listed(ctx.trajectories, "reward", "value_gamma", "discount") == [[3, 4, 4], [0.125, 0.25, 0.5], [0, 0, 0]]
    assert listed(ctx.trajectories, "obs", "next_obs", "terminated") == [[0, 1, 2], [3, 3, 3], [True] * 3]


def test_the_last_steps_wait_for_the_next_fragment():
    enhancer, folded = nstep_reward_enhancer(config(*THREE_STEP)), []
    for start, reward in enumerate([1, 2, 4, 8, 16]):
        ctx = Context(trajectories=fragment(episode([reward], start=start)))
        enhancer(ctx)
        folded.append(None if ctx.trajectories is None else listed(ctx.trajectories, "obs", "reward", "next_obs"))
    assert folded == [None, None, [0, 3, 3], [1, 6, 4], [2, 12, 5]]


def test_observations_that_share_storage_are_left_alone():
    storage = np.arange(4, dtype=np.float32).reshape(1, 4, 1)
    rows = {name: column[None] for name, column in episode([1, 2, 4], "truncated").items()}
    ctx = Context(episodes=make_batch(rows | {"obs": storage[:, :-1], "next_obs": storage[:, 1:]}))
    nstep_reward_enhancer(config(*THREE_STEP))(ctx)
    assert listed(ctx.episodes, "obs", "next_obs", "discount") == [[0, 1, 2], [3, 3, 3], [0.125, 0.25, 0.5]]
    assert storage.ravel().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("collector", [StepCollector, EpisodeCollector])
@pytest.mark.parametrize("place", ["before replay", "after replay"])
def test_both_places_give_the_learner_the_same_rows(collector, place):
    cfg = config(*THREE_STEP, "policy.collect.steps_per_env=4", "policy.learn.updates_per_step=5")
    policy, buffer_, fold = Spy(), ReplayBuffer(100), [nstep_reward_enhancer(cfg)]
    early, late = (fold, []) if place == "before replay" else ([], fold)
    loop = update_loop(cfg, replay_sampler(cfg, buffer_), *late, trainer(cfg, policy))
    run(collector(cfg, policy, counters(cfg, 4)), *early, data_pusher(cfg, buffer_), loop, steps=4)
    seen = {tuple(listed(batch, "obs", "reward", "next_obs", "discount")) for batch in policy.batches}
    assert seen == {(0, 2.75, 3, 0.125), (1, 4.5, 4, 0), (2, 5, 4, 0), (3, 4, 4, 0)}


def test_data_is_never_folded_twice_or_from_single_rows():
    cfg, ctx = config(*THREE_STEP), Context(trajectories=fragment(episode([1, 2, 4])))
    nstep_reward_enhancer(cfg)(ctx)
    with pytest.raises(WiringError, match="already folded"):
        nstep_reward_enhancer(cfg)(ctx)
    with pytest.raises(WiringError, match="windows of policy.nstep=3"):
        nstep_reward_enhancer(cfg)(Context(train_data=make_batch(episode([1, 2, 4]))))
