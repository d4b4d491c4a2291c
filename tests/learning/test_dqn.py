from functools import partial
from itertools import product
from statistics import fmean

import numpy as np
import pytest

from engine import ReplayBuffer, make_batch, task
from middleware import replay_sampler, trainer
from policies import DQNPolicy
from tests.learning.checks import assert_mostly, check, logged, rows, train, train_small, trained_model
from tests.learning.tasks import NoisyFork, StateBandit
from treadle import load_config
from treadle.envs import Lock


def mean_cartpole_return(seed, target_period=500):
    """The mean over the run: DQN's return swings widely between evaluations, and luck alone gives high peaks."""
    budget = ("run.env_steps=50_000", "eval.every=5_000")
    result = train("dqn", seed, "env.id=CartPole-v1", *budget, f"policy.learn.target_period={target_period}")
    return fmean(logged(result, "eval/return"))


@pytest.mark.learning
def test_the_plain_preset_learns_cartpole():
    never_copied = partial(mean_cartpole_return, target_period=10**9)
    check(mean_cartpole_return, lambda value: value >= 200, ablation=never_copied)


def mean_bootstrapped_value(seed, double):
    result = train_small(
        "dqn",
        seed,
        "run.env_steps=10_000",
        "policy.nstep=1",
        "policy.dueling=false",
        f"policy.double={double}",
        "policy.explore.epsilon=1",  # so that both learn from the same rows
        "policy.learn.updates_per_step=0.125",
        # The two networks err independently only if replay turns over between copies, and the online one keeps up.
        "policy.learn.learning_rate=5e-3",
        "replay.size=500",
        "policy.learn.target_period=1_000",
        env=NoisyFork,
    )
    return fmean(logged(result, "train/next_value"))


@pytest.mark.learning
def test_double_overestimates_less_than_a_plain_max():
    def double_and_plain(seed):
        return mean_bootstrapped_value(seed, double=True), mean_bootstrapped_value(seed, double=False)

    assert_mostly(double_and_plain, lambda values: values[0] <= values[1] - 0.03)


def error_over_all_actions(seed, dueling):
    result = train_small(
        "dqn",
        seed,
        "run.env_steps=2_400",
        "policy.nstep=1",
        f"policy.dueling={dueling}",
        "policy.explore.epsilon=1",
        "policy.learn.warmup_steps=0",
        "policy.learn.updates_per_step=0.125",
        env=StateBandit,
    )
    assert result.updates == 300
    errors = trained_model(result)(rows(*np.eye(20))) - rows(StateBandit.rewards).T
    return errors.square().mean().sqrt().item()


def test_dueling_shares_a_states_value_between_its_actions():
    def dueling_and_plain(seed):
        return error_over_all_actions(seed, dueling=True), error_over_all_actions(seed, dueling=False)

    assert_mostly(dueling_and_plain, lambda errors: errors[0] < errors[1] / 2)


def every_episode_of(lock):
    """The rows of every sequence of actions, in which one row alone pays."""
    steps = []
    for actions in product(range(2), repeat=len(lock.code)):
        obs, _ = lock.reset()
        for action in actions:
            next_obs, reward, terminated, truncated, _ = lock.step(action)
            discount = np.float32(0 if terminated else 0.9)
            steps.append((obs, action, np.float32(reward), next_obs, terminated, truncated, discount))
            obs = next_obs
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "discount")
    return make_batch(dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True)))


def start_value_from_a_fixed_replay(seed, prioritized=True):
    cfg = load_config(
        "dqn",
        "run.compile=false",
        "policy.nstep=1",
        "policy.learn.target_period=50",
        "policy.learn.target_period_unit=updates",
        f"replay.prioritized={prioritized}",
        seed=seed,
    )
    lock = Lock(10)
    with task.start(cfg):
        policy = DQNPolicy(lock.observation_space, lock.action_space, cfg.policy)
        buffer_ = ReplayBuffer(cfg.replay.size)
        buffer_.push(every_episode_of(lock))
        task.use(replay_sampler(cfg, buffer_))
        task.use(trainer(cfg, policy))
        task.run(max_step=2_000)  # by 3,000, uniform draws often get there too
    start, _ = lock.reset()
    return policy.model(rows(start)).max().item()


@pytest.mark.learning
def test_priorities_find_the_one_row_that_pays():
    measure = start_value_from_a_fixed_replay
    check(measure, lambda value: abs(value - 0.9**9) <= 0.05, ablation=partial(measure, prioritized=False))
