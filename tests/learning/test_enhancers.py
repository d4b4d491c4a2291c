from functools import partial

import pytest

from middleware.model_based.dynamics import DynamicsEnsemble
from tests.learning.checks import assert_mostly, check, train, train_small
from tests.learning.tasks import Point
from tests.recordings import played, saved
from treadle.envs import Lock

pytestmark = pytest.mark.learning


def lock_opened(algorithm, *assignments):
    env = Lock(20)
    source = saved(played(env, 1, act=lambda obs: env.code[obs.argmax()]))
    settings = "env.id=treadle.envs:Lock", f"data.source={source}", "run.env_steps=40_000", "sil.updates=4"
    return lambda seed: train_small(algorithm, seed, *settings, *assignments).eval_success


@pytest.mark.parametrize("algorithm", ["a2c", "ppo"])
def test_self_imitation_makes_a_habit_of_one_success(algorithm):
    own = ["policy.collect.steps_per_env=20", "policy.learn.epochs=2", "policy.learn.batch_size=80"] * (
        algorithm == "ppo"
    )
    opened = partial(lock_opened, algorithm, *own)
    check(opened(), lambda success: success >= 0.9, ablation=opened("sil.weight=0"))


def point_return(seed, *assignments):
    settings = "run.env_steps=1000", "policy.learn.warmup_steps=100", "eval.episodes=100"
    return train("mbpo", seed, *settings, *assignments, env=Point).eval_return


def test_imagined_rows_stand_in_for_real_ones(monkeypatch):
    def with_models(seed):
        return point_return(seed, "policy.learn.updates_per_step=10", "mbpo.refit_every=100")

    def without(seed):
        return point_return(seed, "policy.learn.updates_per_step=1", "mbpo=null")

    check(with_models, lambda value: value >= -5, ablation=without)
    monkeypatch.setattr(DynamicsEnsemble, "_update", lambda *_: 0.0)
    assert_mostly(with_models, lambda value: value < -5, "unfitted models should miss")


def test_mbpo_swings_up_pendulum_in_half_of_sacs_steps():
    """`sac-pendulum` first evaluates at -250 after 3,500 to 4,250 steps."""

    def after_1750_steps(seed, *assignments):
        return train("mbpo", seed, "run.env_steps=1750", "eval.episodes=100", *assignments).eval_return

    def sac(seed):
        return train("sac-pendulum", seed, "run.env_steps=1750", "policy.learn.learning_rate=2e-3").eval_return

    check(after_1750_steps, lambda value: value >= -250, ablation=sac)


def test_td3_acts_through_a_learned_latent_space():
    def quartile_return(seed, *assignments):
        return train("td3-vae", seed, "run.env_steps=10_000", "eval.episodes=100", *assignments).eval_return

    def untrained(seed):
        return quartile_return(seed, "policy.vae.learning_rate=0", "policy.vae.pretrain_updates=0")

    check(quartile_return, lambda value: value >= 0.8, ablation=untrained)
