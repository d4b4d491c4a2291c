"""A learned reward against the true one."""

import numpy as np
import pytest

import treadle
from engine import Context, Task
from engine.data.columns import Columns
from middleware import reward_estimator
from middleware.reward_models.audit import correlation
from middleware.reward_models.samples import EvenSample
from tests.helpers import episode, fragment
from tests.resume.stopping import assert_stops_change_nothing
from tests.roles.parts import rows_of

WARNING = "may be exploiting"


class Places:
    """It pays the observation, plus a level that may drift."""

    replaces_reward = audited = True
    level = 0.0

    def estimate(self, batch):
        return batch.obs[:, 0] + self.level


def test_the_correlation():
    assert correlation(np.float32([1, 2, 3]), np.float32([1, 3, 2]) + 1e6) == pytest.approx(0.5)
    assert correlation(np.float32([1, 2, 3]), np.float32([0.1] * 3)) is None


def audited(places, rewards, drift=0):
    """Each period has ten episodes of 100 steps, around one place and one reward. Gives what each logged."""
    rng, model, logged = np.random.default_rng(0), Places(), []
    with Task().start(cfg := treadle.load_config("ppo", "run.env_steps=10_000")):
        estimator = reward_estimator(cfg, model)
    for period, (place, reward) in enumerate([(0, 0), *zip(places, rewards, strict=True)]):
        paid, obs = rng.normal([[[reward]], [[place]]], 0.1, (2, 10, 100)).astype(np.float32)
        episodes = [episode(each, "truncated", obs=at[:, None]) for each, at in zip(paid, obs, strict=True)]
        ctx = Context(trajectories=fragment(*episodes), env_step=1000 * period)
        ctx.metrics.update({"collect/return": paid.sum(1).tolist(), "collect/length": [100] * 10})
        estimator(ctx)
        logged.append(ctx.metrics)
        model.level += drift
    return logged[1:]


def test_the_learned_return_is_logged_and_the_warning_comes_once(said):
    logged = audited(places=[0, 1, 2, 3], rewards=[0, 1, 0.5, 0])
    assert [each["reward/Places/return"][0] for each in logged] == pytest.approx([0, 100, 200, 300], abs=3)
    assert all(-0.2 < each["reward/Places/correlation"][0] < 0.2 for each in logged)  # within a batch, both are noise
    assert said(WARNING) == said("Since step 2,000") == [True]


@pytest.mark.parametrize(
    ("places", "rewards", "drift"),
    [
        pytest.param([0, 1, 2, 3], [0, 1, 2, 3], 0, id="both climb"),
        pytest.param([0, 1, 2, 3], [0, 1, 1, 1], 0, id="the true return is level"),
        pytest.param([0, 3, 2, 1], [0, 3, 2, 1], 0, id="both fall"),
        pytest.param([0, 3, 2, 1], [0, 3, 2, 1], 5, id="both fall, and the model's level rises"),
    ],
)
def test_no_warning(said, places, rewards, drift):
    audited(places, rewards, drift)
    assert not any(said(WARNING))


RUN = ("dqn", "env.id=treadle.envs:Lock", "env.num_envs=4", "policy.collect.steps_per_env=25", "run.compile=false")
RUN += ("run.env_steps=2500", "policy.learn.updates_per_step=0.01", "policy.learn.warmup_steps=100", "eval.episodes=1")


def test_it_resumes_exactly():
    assert_stops_change_nothing(*RUN, stops=(3, 14), reward_model=Places)
    assert sum("reward/Places/return" in row for row in rows_of("stopped")) == 2


def test_it_hears_of_collectors_episodes(workers):
    """An episode's first step is the only one at the lock's first position, and it has 20."""
    rows = rows_of(treadle.train(*RUN, "run.collectors=1", reward_model=Places, progress=False).run_dir)
    assert [row["reward/Places/return"] for row in rows if "reward/Places/return" in row] == pytest.approx(
        [1, 1], abs=0.3
    )


@pytest.mark.parametrize("at_once", [1, 7, 5000])
def test_a_sample_is_even_over_time_and_over_each_environments_steps(at_once):
    sample = EvenSample(100)
    for start in range(0, 5000, at_once):
        sample.add(Columns(number=np.arange(start, min(start + at_once, 5000))))
        if start % 91 == 0:
            sample, state = EvenSample(100), sample.state_dict()
            sample.load_state_dict(state)
    numbers = sample.rows().number
    assert numbers.tolist() == np.argsort(np.arange(5000) * (5**0.5 - 1) / 2 % 1)[:100].tolist()
    for share in (numbers // 1250, numbers % 4):
        assert np.bincount(share) == pytest.approx([25] * 4, abs=3)
