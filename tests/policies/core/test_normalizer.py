"""Observation and reward normalisation, in the policy and in its stage. Gamma is 0.5."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import middleware as m
from engine import ConfigError, TreadleError, WiringError, checkpoint, make_batch, make_envs, stage
from engine.data.batch import to_arrays, to_tensors
from engine.data.layouts import pad_episodes
from policies import A2CPolicy, DQNPolicy, PGPolicy, PPOPolicy
from tests.helpers import Counter, config, episode, fragment, joined, listed, run
from tests.policies.batches import THREE, VECTOR
from tests.policies.recipes import ALGORITHMS, Strict, brief, briefly_trained, counter_for
from tests.policies.test_algorithms import linear, set_line

OBSERVATIONS, REWARDS = {"observations": True}, {"rewards": True}
BOTH = OBSERVATIONS | REWARDS


def moments(policy, of="obs"):
    weights = policy.get_weights()
    return [weights[f"normalizer/{of}/{name}"].item() for name in ("count", "mean", "variance")]


def show(policy, *batches, updater=None):
    updater = updater or m.normalizer_updater(policy)
    for batch in batches:
        run(updater, trajectories=batch)
    return updater


def identity(policy_class=PPOPolicy, normalize=OBSERVATIONS):
    """Its action is what its network is given."""
    policy = linear(policy_class, spaces.Box(-np.inf, np.inf), normalize=normalize, discount_factor=0.5)
    set_line(policy.model.actor, [0], weight=1)
    return policy


def seen(policy, value, **options):
    return policy.compute_actions(np.float32([[value]]), explore=False, **options)[0].item()


@pytest.mark.parametrize("compiles_acting", [False, True])
def test_the_statistics_travel_with_weights_params_and_state_and_acting_leaves_them_alone(compiles_acting, tmp_path):
    learner, collector, resumed, other = (identity() for _ in range(4))
    for policy in (learner, collector, resumed):
        policy.compile_plan.compiles_acting = compiles_acting
        assert seen(policy, 4) == pytest.approx(4)
    show(learner, fragment(episode([0], start=1)), fragment(episode([0, 0], start=2)))
    collector.set_weights(learner.get_weights())
    resumed.load_state_dict(checkpoint.load(checkpoint.save(tmp_path, 0, learner.state_dict())))
    for policy in (learner, collector, resumed):
        assert [seen(policy, 4), seen(policy, -100)] == pytest.approx([2.449, -10], abs=1e-3)
        assert (moments(policy), policy.compile_plan.compiles_acting) == (pytest.approx([3, 2, 2 / 3]), compiles_acting)
    assert [seen(other, 4, params=learner.get_weights()), seen(other, 4)] == pytest.approx([2.449, 4], abs=1e-3)


def test_only_boxes_are_normalised_and_bytes_become_floats():
    space = spaces.Dict(
        small=spaces.Box(0, 9, (), np.uint8),
        far=spaces.Tuple([spaces.Box(0, 1e13, (1,), np.float64), THREE]),
        pixels=spaces.Box(0, 255, (1,), np.uint8),
        action_mask=spaces.Box(0, 1, (3,)),
    )
    policy = PPOPolicy(space, THREE, {"normalize": OBSERVATIONS})

    def obs(*values):
        far = {"0": 1e12 + np.float64(values)[:, None], "1": np.array(values) % 3}
        return {"small": np.uint8(values), "far": far, "pixels": np.uint8(values)[:, None], "action_mask": [[0, 1, 1]]}

    policy.normalizer.count_observations(policy.normalizer.boxes_of(obs(1, 5)))
    result = policy.normalized(to_tensors({"obs": obs(2)})).obs
    assert (result.small.item(), result.far["0"].item()) == pytest.approx((-0.5, -0.5))
    assert (result.far["1"].item(), result.pixels.item(), result.action_mask.tolist()) == (2, 2, [[0, 1, 1]])


def test_a_return_runs_on_across_fragments_and_a_reload_and_stops_at_either_kind_of_end():
    policy = identity(normalize=REWARDS)
    first = fragment(episode([2, 1]), joined(episode([4], "truncated"), episode([6], "terminated")))
    second = fragment(episode([0, 2]), episode([99, 8], valid=np.array([False, True])))
    later = m.normalizer_updater(policy)
    later.load_state_dict(show(policy, first).state_dict())
    show(policy, second, updater=later)
    returns = [2, 2, 1, 2.5, 4, 6, 8]
    assert moments(policy, "returns") == pytest.approx([7, np.mean(returns), np.var(returns)])


def test_each_collectors_returns_are_its_own_and_end_when_it_restarts():
    def sent(stream, reward, restarted=False):
        return fragment(episode([reward], stream=np.array([stream]), restarted=np.array([restarted])))

    policy = identity(normalize=REWARDS)
    show(policy, sent(0, 4), sent(1, 8), sent(0, 0), sent(1, 1, restarted=True))
    assert moments(policy, "returns")[:2] == pytest.approx([4, np.mean([4, 8, 2, 1])])


def test_the_padding_of_episodes_is_not_counted():
    policy = identity(PGPolicy, BOTH)
    episodes = make_batch(pad_episodes([episode([2, 2], "terminated", start=1), episode([4], "truncated", start=3)]))
    collect = stage(writes=["episodes"])(lambda ctx: setattr(ctx, "episodes", episodes))
    run(collect, m.normalizer_updater(policy))
    assert [*moments(policy), *moments(policy, "returns")] == pytest.approx([3, 2, 2 / 3, 3, 3, 2 / 3])


def test_a_postprocessor_sees_normalised_values_and_its_batch_keeps_the_raw_ones():
    policy = identity(normalize=BOTH)
    set_line(policy.model.critic, [0], weight=1)
    show(policy, fragment(episode([1], "terminated", start=1), episode([7], "terminated", start=5)))
    # Observations have mean 3 and deviation 2, and returns a root mean square of 5.
    batch = policy.postprocess_trajectory(episode([10], start=7, action=np.float32([[0]]), behaviour=[[0.0, 0.0]]))
    assert listed(batch, "obs", "next_obs", "reward") == [7, 8, 10]
    assert listed(batch, "value", "value_target") == pytest.approx([2, 10 / 5 + 0.5 * 2.5])


def test_a_reward_that_a_postprocessor_changes_is_not_scaled_twice_and_it_may_not_replace_observations():
    def changing(name):
        changes = {"postprocess_fn": lambda policy, batch, others: {name: batch[name] + 1}}
        policy = identity(PGPolicy.with_updates(**changes), BOTH)
        show(policy, fragment(episode([5])))
        return policy.normalized(to_tensors(policy.postprocess_trajectory(episode([10]))))

    assert changing("reward").reward.item() == 10 / 5 + 1
    with pytest.raises(TreadleError, match="postprocess_fn replaces obs"):
        changing("obs")


def test_both_q_networks_see_normalised_values():
    policy = linear(DQNPolicy, normalize=BOTH, dueling=False)
    set_line(policy.model.body, [0, 0], weight=1)
    set_line(policy.target.body, [0, 0], weight=4)
    show(policy, fragment(episode([1], "terminated", start=1), episode([7], "terminated", start=5)))
    assert policy.compute_td_error(episode([10], start=7)).item() == pytest.approx(10 / 5 + 0.5 * 4 * 2.5 - 2)


@pytest.mark.parametrize(("paid", "scaled"), [(0, 3), (1000, 0.003)])
def test_returns_that_never_vary_do_not_blow_rewards_up(paid, scaled):
    policy = identity(normalize=REWARDS)
    show(policy, fragment(*[episode([paid], "terminated")] * 3))
    assert policy.normalized(to_tensors({"reward": [3.0]})).reward.item() == pytest.approx(scaled)


@pytest.mark.parametrize("preset", ALGORITHMS)
def test_every_recipe_counts_each_real_step_once_and_reports_true_returns(preset):
    def vector():  # it spends a step on each reset
        return gym.vector.SyncVectorEnv([partial(counter_for, preset, 3)] * 2)

    drawn = []
    last = [lambda ctx: drawn.append(ctx.train_data)]
    policy, task = briefly_trained(brief(preset, policy={"normalize": BOTH}), vector, iterations=3, last=last)
    steps = task.ctx.env_step
    assert (moments(policy)[0], moments(policy, "returns")[0], steps < 60 or preset == "pg") == (steps, steps, True)
    assert moments(policy)[1:] == pytest.approx([1, 2 / 3], abs=0.05)
    assert set(task.ctx.metrics["collect/return"]) == {1 + 2 + 3}
    if preset != "a3c":
        assert set(to_arrays(drawn[-1]).obs.ravel()) <= {0, 1, 2}


@pytest.mark.parametrize("model", [{}, {"memory": "gru", "memory_size": 8}])
def test_ppos_first_ratio_is_one_while_the_statistics_move(model):
    cfg = brief("ppo", "policy.learn.batch_size=null", "policy.learn.epochs=1", "policy.learn.learning_rate=0.05")
    cfg.policy.update(normalize=BOTH, model=model)
    env, divergences = partial(Strict, spaces.Box(-5, 50, (3,)), THREE), []
    policy, _ = briefly_trained(cfg, env, iterations=4, last=[lambda ctx: divergences.append(ctx.train_output["kl"])])
    assert divergences == pytest.approx([0] * 4, abs=1e-6)
    assert policy.get_weights()["normalizer/obs/mean"].min() > 10


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("collect post train", "policy.normalize set, but nothing updates.*Put normalizer_updater"),
        ("collect worker applier", "policy.normalize set, but nothing updates"),
        ("update collect post train", "Put a StepCollector or an EpisodeCollector earlier"),
        ("collect update update post train", "would count each step a second time"),
        ("collect fold update", "needs each step's own reward"),
        ("collect loop", "would repeat normalizer_updater"),
    ],
)
def test_a_pipeline_that_would_miscount_is_refused(stages, message):
    cfg, replay_cfg = config("a2c", policy={"normalize": BOTH}), config("dqn")
    envs = make_envs(cfg, env=Counter)
    policy = A2CPolicy(envs.observation_space, envs.action_space, cfg.policy)
    make = {
        "collect": lambda: m.StepCollector(cfg, policy, envs),
        "update": lambda: m.normalizer_updater(policy),
        "post": lambda: m.postprocessor(cfg, policy),
        "train": lambda: m.trainer(cfg, policy),
        "worker": lambda: m.gradient_worker(policy),
        "applier": lambda: m.gradient_applier(policy),
        "fold": lambda: m.nstep_reward_enhancer(replay_cfg),
        "loop": lambda: m.update_loop(replay_cfg, m.normalizer_updater(policy)),
    }
    with pytest.raises(WiringError, match=message):
        run(*(make[name]() for name in stages.split()))


def test_the_stage_does_nothing_for_a_policy_that_normalises_nothing():
    policy = PPOPolicy(VECTOR, THREE)
    show(policy, fragment(episode([1])))
    assert policy.get_weights().keys() == policy.model.state_dict().keys()


def test_observations_with_nothing_to_normalise_are_refused():
    with pytest.raises(ConfigError, match="policy.normalize.observations has no effect on Discrete"):
        PPOPolicy(THREE, THREE, {"normalize": OBSERVATIONS})
