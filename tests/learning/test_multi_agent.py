from functools import cache, partial
from statistics import fmean, variance

import numpy as np
import pytest
import torch
from mpe2 import simple_spread_v4
from pettingzoo.classic import tictactoe_v3

import treadle
from policies.multi_agent.central_critic import explained_variance
from tests.learning.checks import SEEDS, assert_mostly, check, logged, rows, train, train_small
from tests.multi_agent.games import Echo, Follower, NameYourBit

pytestmark = pytest.mark.learning
ZOO = "env.type=pettingzoo"


def least_chance_of_the_common_arm(seed, graph="ring"):
    """Bare logits, and 500 rounds of 16 pulls."""
    bare = ("policy.model.hidden_sizes=[]", "policy.learn.learning_rate=0.3", f"policy.graph={graph}")
    policies = treadle.load(train_small("networked-pg", seed, *bare).run_dir).policy
    return min(each.model(rows([0])).softmax(1)[0, 4].item() for each in policies.values())


def test_networked_agents_agree_on_the_arm_that_is_best_for_all():
    measure = least_chance_of_the_common_arm
    check(measure, lambda chance: chance >= 0.9, ablation=partial(measure, graph=[]))


def accuracy_and_explained_variance(algorithm, seed):
    settings = ("run.env_steps=30_000", "policy.learn.learning_rate=1e-3", "policy.collect.steps_per_env=5")
    settings += ("policy.learn.epochs=1", "policy.learn.batch_size=null", "policy.learn.grad_clip=40")
    result = train_small("a2c", seed, ZOO, f"policy.type={algorithm}", *settings, env=NameYourBit)
    policy = treadle.load(result.run_dir).policy["shared"]
    rng = np.random.default_rng(seed)
    own, partner = (rows(*np.stack([rng.integers(2, size=5000), rng.normal(size=5000)], 1)) for _ in "ab")
    actions = [torch.from_numpy(policy.compute_actions(obs.numpy())[0]) for obs in (own, partner)]
    named = (actions[0] == own[:, 0]).float()
    if algorithm == "a2c":
        value = policy.model.value(own)
    else:
        b = {"obs": partner, "action": actions[1], "present": torch.ones(5000, dtype=torch.bool)}
        value = policy.model.central_critic(own, {"0": {**b, "present": ~b["present"]}, "1": b})[1]
    return round(named.mean().item(), 3), round(explained_variance(value, named + 10 * partner[:, 1]).item(), 3)


@pytest.mark.parametrize("algorithm", ["ca2c", "mappo"])
def test_only_a_central_critic_explains_what_the_partner_sees(algorithm):
    """The accuracy is that of sampled actions."""
    measure = accuracy_and_explained_variance
    check(partial(measure, algorithm), lambda both: min(both) >= 0.9, ablation=partial(measure, "a2c"))


def share_of_influential_actions(preset, seed, weight=1):
    """At their usual rates A3C and IMPALA learn too little in these steps. At a faster one they need more entropy, or
    they give up actions 0 and 1 before the model has seen what those do."""
    settings = [ZOO, "run.env_steps=40_000", f"policy.influence.weight={weight}", "policy.model.memory=none"]
    if preset != "moa-ppo":
        settings += ["policy.learn.learning_rate=1e-3", "policy.learn.entropy_weight=0.1"]
        settings += ["policy.collect.steps_per_env=20", *["policy.learn.batch_size=160"] * (preset == "moa-impala")]
    result = train_small(preset, seed, *settings, env=Echo, agents={"policies.follower.type": Follower})
    assert max(logged(result, "collect/return/leader")) <= 1 + 1e-6  # the environment's own
    agent = treadle.load(result.run_dir)
    share = fmean(agent.act([1], deterministic=False, agent="leader") < 2 for _ in range(1000))
    print(f"influence {logged(result, 'reward/influence/leader')[-1]:.3f}")
    return share


@pytest.mark.parametrize("preset", ["moa-a3c", "moa-ppo", "moa-impala"])
def test_influence_outweighs_a_small_reward(preset):
    measure = partial(share_of_influential_actions, preset)
    check(measure, lambda share: share >= 0.8, ablation=partial(measure, weight=0))


SPREAD_EPISODES = 300


@cache
def random_spread_returns():
    env, rng, returns = simple_spread_v4.parallel_env(), np.random.default_rng(0), []
    for episode in range(1000):
        env.reset(seed=episode)
        returns.append(0)
        while env.agents:
            returns[-1] += fmean(env.step({agent: rng.integers(5) for agent in env.agents})[1].values())
    return returns


def standard_errors_over_random(preset, seed, *settings):
    result, random = train(preset, seed, f"eval.episodes={SPREAD_EPISODES}", *settings), random_spread_returns()
    error = (logged(result, "final/return_std")[-1] ** 2 / SPREAD_EPISODES + variance(random) / len(random)) ** 0.5
    margin = (result.eval_return - fmean(random)) / error
    print(f"{preset} {settings}: {result.eval_return:.2f} against {fmean(random):.2f}, by {margin:.1f} standard errors")
    return margin


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("preset", "independent"), [("ca2c", "a2c"), ("mappo", "ppo")])
def test_simple_spread(preset, independent, seed):
    standard_errors_over_random(preset, seed, f"policy.type={independent}")  # for the manual's table
    assert standard_errors_over_random(preset, seed) > 5


@pytest.mark.parametrize("seed", SEEDS)
def test_untrained_agents_do_not_beat_random_play(seed):
    assert standard_errors_over_random("ca2c", seed, "run.env_steps=1", "policy.learn.learning_rate=0") < 5


def share_lost_to_random_play(seed, *settings):
    """Over 1,000 games, half of them as each side."""
    agent = treadle.load(train("ppo-tictactoe", seed, *settings).run_dir)
    env, rng, lost = tictactoe_v3.env(), np.random.default_rng(seed), 0
    for game in range(1000):
        env.reset(seed=game)
        own = env.possible_agents[game % 2]
        for name in env.agent_iter():
            obs, reward, terminated, truncated, _ = env.last()
            if terminated or truncated:
                lost += name == own and reward < 0
                env.step(None)
            else:
                env.step(agent.act(obs, agent=name) if name == own else rng.choice(np.flatnonzero(obs["action_mask"])))
    return lost / 1000


def test_self_play_seldom_loses_tic_tac_toe_to_a_random_player():
    untrained = ("run.env_steps=1", "policy.learn.learning_rate=0")
    measure = share_lost_to_random_play
    check(measure, lambda share: share < 0.1, ablation=lambda seed: measure(seed, *untrained))


def two_step_return(preset, seed):
    """With uniform exploration throughout, as in the paper."""
    game = ("env.id=treadle.games.two_step", "policy.discount_factor=0.99", "policy.explore.epsilon=1")
    return train(preset, seed, *game, "run.env_steps=8000", "eval.episodes=1").eval_return


def test_a_monotonic_mix_finds_the_8_that_a_sum_cannot_represent():
    assert_mostly(partial(two_step_return, "qmix"), lambda value: value == 8)
    assert_mostly(partial(two_step_return, "vdn"), lambda value: value == 7, "VDN should stay at 7")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_decomposed_value_forages_better_than_independent_learners(seed):
    independent = ("policy.type=dqn", "policy.dueling=false", "policy.learn.batch_size=384")
    runs = [("vdn",), ("qmix",), ("vdn", *independent)]
    vdn, qmix, dqn = (train(preset, seed, "eval.episodes=200", *rest).eval_return for preset, *rest in runs)
    print(vdn, qmix, dqn)
    assert min(vdn, qmix) > dqn + 0.03
