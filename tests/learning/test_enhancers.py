from functools import partial

import pytest

from tests.learning.checks import check, train_small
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
