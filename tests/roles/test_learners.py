import numpy as np
import pytest
import torch
from gymnasium import spaces

import treadle
from engine import ConfigError, Role, stage, task
from policies import DQNPolicy, PPOPolicy, build_policy
from tests.roles.parts import train

SPACES = spaces.Box(-9, 9, (3,)), spaces.Discrete(2)
SETTINGS = {"learn": {"learning_rate": 0.01, "grad_clip": 0.1, "adam_epsilon": 0.1}}  # so that a gradient's size counts


def random_rows(seed, count):
    rng = np.random.default_rng(seed)
    numbers = ("reward", "advantage", "value", "value_target", "log_prob")
    ends = np.isin(np.arange(count), [count // 3, count - 1])
    return {
        **{name: rng.normal(size=count).astype(np.float32) for name in numbers},
        **{name: rng.normal(size=(count, 3)).astype(np.float32) for name in ("obs", "next_obs")},
        "behaviour": rng.normal(size=(count, 2)).astype(np.float32),
        "action": rng.integers(2, size=count),
        "discount": np.full(count, 0.9, np.float32),
        "terminated": np.zeros(count, bool),
        "truncated": np.zeros(count, bool),
        "cut": ends,
    }


def practise(kinds, sizes=(32, 32, 33, 1, 32)):
    """Each policy's weights, and the stats and row counts of its updates."""
    with task.start():
        policies = [kind(*SPACES, SETTINGS, compile=False) for kind in kinds]
        counts, stats = [], []
        for policy in policies:
            policy.model.register_forward_pre_hook(lambda _, given: counts.append(len(given[0])))

        @stage(roles=[Role.LEARNER])
        def learn(ctx):
            stats.extend(each.learn_on_batch(random_rows(ctx.total_step, sizes[ctx.total_step])) for each in policies)

        task.use(learn).run(max_step=len(sizes))
    return [policy.get_weights() for policy in policies], stats, counts


def test_two_learners_on_half_batches_make_the_update_of_one_on_the_whole():
    kinds = [PPOPolicy, DQNPolicy]
    weights, stats, counts = practise(kinds)
    shared_weights, shared_stats, shared_counts = treadle.run(lambda: practise(kinds), learners=2)
    assert (counts[0], shared_counts[0]) == (32, 16)
    torch.testing.assert_close(shared_weights, weights, atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(shared_stats, stats, atol=1e-5, rtol=1e-4)
    assert any("priority" in each for each in stats)
    untrained = PPOPolicy(*SPACES, SETTINGS).get_weights()
    assert max((weights[0][name] - untrained[name]).abs().max() for name in untrained) > 1e-3


def test_learners_follow_the_lead_when_a_stage_changes_only_its_weights():
    def main():
        with task.start():
            policy = PPOPolicy(*SPACES, SETTINGS, compile=False)

            def learn(ctx):
                if task.router.node_id == 0 and ctx.total_step in (0, 1):
                    policy.set_weights({name: tensor * 2 for name, tensor in policy.get_weights().items()})
                policy.learn_on_batch(random_rows(0, 8))
                torch.save(policy.get_weights(), f"weights-{task.router.node_id}")

            task.use(learn).run(max_step=2)

    treadle.run(main, learners=2)
    torch.testing.assert_close(torch.load("weights-0"), torch.load("weights-1"), atol=0, rtol=0)


def test_a_whole_pipeline_ends_with_the_same_weights_under_two_learners():
    settings = ("dqn-her-bitflip", "run.env_steps=640", "replay.prioritized=true", "reward_model.type=rnd")
    results = [train(*settings, "policy.learn.adam_epsilon=1e-3", f"run.learners={count}") for count in (1, 2)]
    one, two = (treadle.load(result.run_dir).policy.get_weights() for result in results)
    assert results[0].updates == results[1].updates > 30
    torch.testing.assert_close(two, one, atol=1e-5, rtol=1e-4)


def test_a_policy_without_gradients_is_refused():
    with pytest.raises(ConfigError, match="Counts has no gradients for several learners"):
        train("pg", "run.learners=2", policy=build_policy("Counts", update_fn=lambda policy, batch: {}))
