from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import treadle
from tests.learning.checks import SEEDS, check, train
from tests.learning.test_continuous import LINE, NARROW, OneStep
from treadle.cli.collecting import collect

pytestmark = pytest.mark.learning


def return_near_a_cliff(space, seed, weight=1):
    """The data stays within 0.2 of the middle. Further right is better up to 0.4, and then pays -1.

    At the default weight of 5 the penalty drowns so slight a slope, and the policy stays in the middle, around 0.
    """
    discrete = isinstance(space, spaces.Discrete)
    rng = np.random.default_rng(seed)
    actions = rng.integers(2, size=2000) if discrete else rng.uniform(-0.2, 0.2, (2000, 1))

    def reward(action):
        if discrete:  # what was never tried looks better than all that was, though it is worse
            return np.float32([-0.5, -0.3, -1, -1])[action]
        return np.where(action <= 0.4, action, -1).squeeze(-1)

    ones = np.ones((2000, 1))
    np.savez("cliff.npz", observations=ones, actions=actions, rewards=reward(actions), terminals=ones)
    settings = "run.env_steps=3000", "policy.auto_temperature=false", "policy.learn.temperature=0.01", NARROW
    settings += "policy.learn.batch_size=64", "eval.episodes=1", f"policy.learn.conservative_weight={weight}"
    settings += "policy.learn.learning_rate=3e-3", "policy.learn.actor_learning_rate=1e-3"
    return train("cql", seed, *settings, "data.source=cliff.npz", env=partial(OneStep, space, reward)).eval_return


@pytest.mark.parametrize(("space", "enough"), [(LINE, 0), (spaces.Discrete(4), -0.31)], ids=["continuous", "discrete"])
def test_the_penalty_keeps_the_policy_where_the_data_is(space, enough):
    measure = partial(return_near_a_cliff, space)
    check(measure, lambda value: value >= enough, ablation=partial(measure, weight=0))


@pytest.fixture(scope="module")
def mixed_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pendulum")
    teacher = treadle.train("sac-pendulum", "run.env_steps=8000", out=folder / "teacher", progress=False)
    return collect([folder / "teacher"], 25, out=folder / "mixed-v0", random_shares=(0, 0.5, 0.75, 1)), teacher


@pytest.mark.parametrize("seed", SEEDS)
def test_cql_beats_mixed_data_and_its_clone(mixed_data, seed):
    data, teacher = mixed_data
    source = f"data.source={data['path']}"
    cql = train("cql-pendulum", seed, source).eval_return
    clone = train("bc", seed, source, "env.id=Pendulum-v1", "eval.episodes=100").eval_return
    print(f"teacher {teacher.eval_return:.0f}, data {data['mean_return']:.0f}, BC {clone:.0f}, CQL {cql:.0f}")
    assert cql > max(data["mean_return"], clone)
