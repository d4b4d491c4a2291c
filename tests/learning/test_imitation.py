"""With the environment's reward hidden, each model must teach PPO the task, and must not from the wrong lessons."""

from functools import partial
from itertools import combinations

import gymnasium as gym
import numpy as np
import pytest

import treadle
from engine import load_dataset, make_batch, make_envs
from middleware import make_reward_model
from tests.learning.checks import SEEDS, assert_mostly, check, train
from tests.learning.tasks import Point, expert
from tests.middleware.reward_models.test_endings import Corridor, straight_out
from tests.recordings import played, saved
from treadle.cli.collecting import collect

pytestmark = pytest.mark.learning

PPO = ["run.env_steps=100_000", "env.num_envs=16", "eval.episodes=100", "policy.discount_factor=0.9"]
PPO += ["policy.collect.steps_per_env=60", "policy.learn.batch_size=240", "policy.learn.epochs=5"]
PPO += ["policy.learn.learning_rate=2e-3", "policy.normalize.rewards=true"]


def true_return(seed, arrays, model, *settings):
    """A model that replaces the reward hides it from the learner, as the contract's test shows."""
    return train("ppo", seed, *PPO, *settings, env=Point, data=saved(arrays), reward_model=model).eval_return


def elsewhere(obs):
    return expert(obs - 1)


@pytest.mark.parametrize("model", ["gail", "red", "pwil", "pdeil", "guided-cost"])
def test_imitation(model):
    def imitated(teacher, seed):
        return true_return(seed, {**played(Point(), 20, teacher, seed), "rewards": None}, model)

    check(partial(imitated, expert), lambda value: value >= -8, ablation=partial(imitated, elsewhere))


SHORT_PPO = ["policy.collect.steps_per_env=64", "policy.learn.epochs=4", "policy.learn.batch_size=128"]
SHORT_PPO += ["policy.learn.learning_rate=1e-3", "policy.normalize.rewards=true"]
SHORT_DQN = ["run.env_steps=3000", "policy.learn.warmup_steps=200", "policy.learn.updates_per_step=0.5"]
SHORT_DQN += ["policy.learn.learning_rate=1e-3", "reward_model.actions=false"]
LEARNERS = {
    "ppo": ["ppo", "run.env_steps=8192", *SHORT_PPO],
    "dqn": ["dqn", *SHORT_DQN, "policy.nstep=1"],
    "3-step dqn": ["dqn", *SHORT_DQN, "policy.nstep=3"],
}


@pytest.mark.parametrize("learner", LEARNERS)
def test_gail_leaves_as_soon_as_the_expert_does(learner):
    def corridor_return(absorbing, seed):
        preset, *settings = LEARNERS[learner]
        chosen = "reward_model.type=gail", f"reward_model.absorbing={absorbing}", "run.compile=false", "eval.episodes=1"
        return train(preset, seed, *chosen, *settings, env=Corridor, data=straight_out()).eval_return

    check(partial(corridor_return, "true"), lambda value: value == -3, ablation=partial(corridor_return, "false"))


@pytest.mark.parametrize("falls", [0, 2])
def test_gail_survives_as_the_expert_does_even_if_that_sometimes_fell(falls):
    def pole_return(seed):
        parts = [played(gym.make("CartPole-v1"), 10, lambda obs: int(obs @ [0.1, 0.3, 3, 1] > 0), seed)]
        parts += [played(gym.make("CartPole-v1"), falls, seed=seed)] if falls else []
        data = saved({key: np.concatenate([part[key] for part in parts]) for key in parts[0]})
        settings = "reward_model.type=gail", "env.num_envs=8", "run.env_steps=200_000", "eval.episodes=20"
        steady = "reward_model.gradient_penalty=0.1", "policy.learn.learning_rate=[[0, 1e-3], [100%, 1e-5]]"
        return train("ppo", seed, *settings, *SHORT_PPO, *steady, data=data).eval_return

    assert_mostly(pole_return, lambda value: value >= 475)


def clumsy_episodes(count, seed):
    """The expert's, with a chance from 50% to 100% that an action is random."""
    rng = np.random.default_rng(seed)

    def act(chance, obs):
        return rng.uniform(-1, 1, 2).astype(np.float32) if rng.random() < chance else expert(obs)

    chances = np.linspace(0.5, 1, count)
    episodes = [played(Point(), 1, partial(act, chance), int(rng.integers(2**31))) for chance in chances]
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}


def test_trex_does_better_than_the_episodes_that_it_ranked():
    def margin(sign, seed):
        arrays = clumsy_episodes(60, seed)
        best_quartile = np.sort(arrays["rewards"].reshape(60, -1).sum(1))[-15:].mean()
        return true_return(seed, {**arrays, "rewards": sign * arrays["rewards"]}, "trex"), best_quartile

    check(partial(margin, 1), lambda pair: pair[0] >= max(-8, pair[1]), ablation=partial(margin, -1))


def test_trex_orders_episodes_that_it_never_saw():
    def share_in_order(sign, seed):
        arrays = clumsy_episodes(60, seed)
        data = saved(arrays, rewards=sign * arrays["rewards"])
        cfg = treadle.load_config("ppo", seed=seed, env=Point, data=data, reward_model="trex")
        model = make_reward_model(cfg, make_envs(cfg))
        unseen = load_dataset(saved(clumsy_episodes(40, seed + 100), "unseen.npz"))
        scores = [model.estimate(make_batch(episode)).sum().item() for episode in unseen.episodes()]
        pairs = combinations(zip(scores, unseen.returns, strict=True), 2)
        return np.mean([(a[0] - b[0]) * (a[1] - b[1]) > 0 for a, b in pairs])

    check(partial(share_in_order, 1), lambda share: share >= 0.8, ablation=partial(share_in_order, -1))


def test_drex_does_better_than_its_slow_demonstrator():
    def margin(teacher, seed):
        arrays = played(Point(), 20, lambda obs: 0.3 * teacher(obs), seed)
        slow = played(Point(), 100, lambda obs: 0.3 * expert(obs), seed)["rewards"].sum() / 100
        return true_return(seed, {**arrays, "rewards": None}, "drex", "reward_model.episodes_per_level=200"), slow

    check(partial(margin, expert), lambda pair: pair[0] >= max(-8, pair[1]), ablation=partial(margin, elsewhere))


@pytest.fixture(scope="module")
def swing_ups(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pendulum")
    treadle.train("sac-pendulum", out=folder / "teacher", progress=False)
    recorded = collect([folder / "teacher"], 20, out=folder / "expert-v0")
    assert recorded["mean_return"] >= -250, "the teacher has not learned the task"
    return recorded


@pytest.mark.parametrize("seed", SEEDS)
def test_gail_swings_up_the_pendulum(swing_ups, seed):
    run = train("ppo-gail-pendulum", seed, data=swing_ups["path"])
    print(f"demonstrations {swing_ups['mean_return']:.0f}, GAIL {run.eval_return:.0f}")
    assert run.eval_return >= -300
