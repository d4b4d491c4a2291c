"""An algorithm's own key keeps its meaning, though Treadle has since added one of that name."""

from functools import reduce

import pytest
import torch

import treadle
from engine.config.documents import expand
from policies import A2CPolicy, DQNPolicy, PPOPolicy, PPOSettings, SACPolicy
from tests.policies.batches import THREE, VECTOR, random_batch

BRIEF = ("run.env_steps=32", "env.num_envs=1", "policy.collect.steps_per_env=32", "eval.episodes=1")


def trained(policy):
    policy.learn_on_batch(random_batch(policy))
    return policy.get_weights()


@pytest.mark.parametrize(
    ("base", "key", "default", "other"),
    [
        (PPOPolicy, "learn.optimizer", "sgd", "lion"),
        (DQNPolicy, "learn.optimizer", None, "sgd"),
        (PPOPolicy, "model.norm", True, False),
        (SACPolicy, "model.norm", "group", "batch"),
        (DQNPolicy, "model.norm", None, None),
        (PPOPolicy, "model.init", "xavier", "uniform"),
        (DQNPolicy, "model.init", 0.1, 0.2),
        (PPOPolicy, "model.critic_hidden_sizes", 128, 64),
        (DQNPolicy, "model.critic_hidden_sizes", [8], [4]),
        (SACPolicy, "critics", "mean", "min"),
    ],
)
def test_it_is_for_the_algorithms_hooks_alone(base, key, default, other):
    own = base.with_updates("Own", defaults=expand({key: default}))
    usual = trained(base(VECTOR, THREE, seed=0))
    for given, value in [({}, default), (expand({key: other}), other)]:
        policy = own(VECTOR, THREE, given, seed=0)
        assert reduce(getattr, key.split("."), policy.cfg) == value
        torch.testing.assert_close(trained(policy), usual, rtol=0, atol=0)


def test_a_group_or_a_subclass_may_have_it_too(caplog):
    class Settings(PPOSettings):
        class Model(PPOSettings.Model):
            norm: bool = True

        model: Model = Model()

    defaults = {"learn": {"optimizer": {"type": "lion", "nesterov": True}}}
    own = PPOPolicy.with_updates("Own", settings=Settings, defaults=defaults)
    policy = own(VECTOR, THREE, {"learn": {"optimizer": {"nesterov": False}}}, seed=0)
    assert (policy.cfg.model.norm, dict(policy.cfg.learn.optimizer)) == (True, {"type": "lion", "nesterov": False})
    torch.testing.assert_close(trained(policy), trained(PPOPolicy(VECTOR, THREE, seed=0)), rtol=0, atol=0)
    assert "Own gives policy.model.norm a value that Treadle's setting of that name cannot have" in caplog.text


def test_a_default_that_treadles_key_can_have_is_that_key(caplog):
    defaults = {"critics": 3, "model": {"norm": "layer"}, "learn": {"optimizer": {"type": "sgd"}}}
    policy = SACPolicy.with_updates(defaults=defaults)(VECTOR, THREE)
    assert (len(policy.model.critics), policy.optimizers["actor"].name) == (3, "sgd")
    assert "actor.body.activations.0.norm.weight" in policy.get_weights()
    assert not caplog.text


def reads_it(policy, stats):
    assert policy.cfg.learn.target_kl == 1e-12


@pytest.mark.parametrize(
    ("preset", "base", "hook", "updates"),
    [("ppo", PPOPolicy, None, 2), ("ppo", PPOPolicy, reads_it, 4), ("a2c", A2CPolicy, None, 4)],
)
def test_its_own_target_kl_ends_no_epochs(preset, base, hook, updates):
    own = base.with_updates("Own", defaults={"learn": {"target_kl": 1e-12}}, after_training_pass=hook)
    assert treadle.train(preset, *BRIEF, "policy.learn.epochs=4", policy=own).updates == updates


def test_such_a_run_trains_resumes_and_loads():
    defaults = {"critics": "mean", "model": {"norm": True, "critic_hidden_sizes": 9}, "learn": {"optimizer": "sgd"}}
    own, brief = SACPolicy.with_updates("Own", defaults=defaults), ("policy.learn.warmup_steps=30", *BRIEF)
    first = treadle.train("sac", *brief, "policy.learn.batch_size=4", policy=own)
    assert treadle.train(None, "run.env_steps=64", resume=first.run_dir, policy=own).updates > first.updates > 0
    assert treadle.load(first.run_dir, policy=own).policy.cfg.learn.optimizer == "sgd"
