import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

import middleware as m
from engine import ConfigError, ReplayBuffer, WiringError
from engine.checkpoint import weights_sha256
from engine.data.batch import to_arrays
from engine.data.columns import Columns, select
from middleware.model_based.dynamics import DynamicsEnsemble, bounded_log_variance, gaussian_loss
from middleware.model_based.settings import DynamicsSettings, MbpoSettings
from policies import SACPolicy
from tests.helpers import Counter, config, episode, run
from tests.learning.tasks import Point
from tests.policies.recipes import brief, briefly_trained

LINE = spaces.Box(-100, 100, (1,))
TINY = ("mbpo.model.max_updates=2", "mbpo.model.hidden_sizes=[4]", "mbpo.rollouts=4", "policy.model.hidden_sizes=[4]")


def test_the_likelihood_by_hand():
    loss = gaussian_loss(torch.tensor(3.0), torch.tensor(math.log(4)), torch.tensor(1.0))
    assert loss.item() == pytest.approx(2 * (1 + math.log(4)) / 2)
    assert bounded_log_variance(torch.tensor([-99.0, -5, 99])).tolist() == pytest.approx([-10, -5, 0.5], abs=0.01)


def fitted(noise, **settings):
    """To a line on which the action is the move, and the reward is 5 plus noise."""
    rng = np.random.default_rng(0)
    obs, action = rng.uniform(-1, 1, (2, 500, 1)).astype(np.float32)
    rows = Columns(obs=obs, action=action, next_obs=obs + action, reward=5 + noise * rng.standard_normal(500))
    settings = {"members": 3, "elites": 2, "hidden_sizes": [], "learning_rate": 0.05, "max_updates": 200, **settings}
    ensemble = DynamicsEnsemble(LINE, LINE, DynamicsSettings.check(settings), 0, rng)
    return ensemble, lambda: ensemble.fit(select(rows, slice(400)), select(rows, slice(400, None)))


@pytest.mark.parametrize(("deterministic", "spread"), [(False, 2), (True, 0)])
def test_the_ensemble_learns_the_change_the_reward_and_its_noise(deterministic, spread):
    ensemble, fit = fitted(2, deterministic=deterministic)
    fit()
    next_obs, reward = ensemble.step(*np.full((2, 1000, 1), 0.5, np.float32), np.arange(1000) % 3)
    assert next_obs.mean() == pytest.approx(1, abs=0.1)
    assert (reward.mean(), reward.std()) == pytest.approx((5, spread), abs=0.4)


def test_elites_have_the_least_held_out_error_and_each_row_gets_its_own_member():
    ensemble, fit = fitted(0, deterministic=True, learning_rate=1e-12, max_updates=1000, patience=2)
    with torch.no_grad():
        ensemble.network.weights[0].zero_()
        ensemble.network.biases[0][:, 0, 0] = torch.tensor([1e6, -1, 0])
    assert fit()["updates"] == 150  # the two checks after the first found no gain
    assert ensemble.elites.tolist() == [2, 1]
    next_obs, _ = ensemble.step(*np.zeros((2, 4, 1), np.float32), np.array([2, 0, 1, 2]))
    assert next_obs.ravel().tolist() == pytest.approx([0, 100, -(3**-0.5), 0], abs=0.08)  # within the space


def imagining(*assignments, end="truncated", **overrides):
    """Real rows count up to 3 and pay 1. The model counts up too, but pays 7 plus the number of its earlier calls."""
    settings = "policy.learn.warmup_steps=0", "policy.learn.batch_size=20", "mbpo.refit_every=10"
    cfg, buffer_, calls = config("mbpo", *TINY, *settings, *assignments, **overrides), ReplayBuffer(100), []
    for _ in range(7):
        rows = episode([1, 1, 1], end, action=np.zeros((3, 1), np.float32))
        buffer_.push(rows)
    stage = m.mbpo_data_enhancer(cfg, buffer_, SACPolicy(LINE, LINE, cfg.policy, seed=0))

    def step(obs, action, members):
        assert set(members) <= set(stage.ensemble.elites)
        calls.append(1)
        return obs + 1, np.full(len(obs), 6 + len(calls), np.float32)

    stage.ensemble.step = step
    return stage, buffer_


def test_a_rollouts_end_is_a_cut_and_no_imagined_step_is_counted_or_stored():
    stage, buffer_ = imagining("mbpo.rollout_length=5", "mbpo.rollouts=1", "mbpo.real_share=0.25")
    ctx, rows = run(stage, env_step=21), stage.imagined
    assert (rows.obs - rows.obs[0]).ravel().tolist() == [0, 1, 2, 3, 4]
    assert (rows.truncated.tolist(), rows.terminated.any()) == ([False] * 4 + [True], False)
    assert rows.discount.tolist() == [0.5] * 5
    assert (to_arrays(ctx.train_data).reward == 1).sum() == 5
    assert (ctx.env_step, len(buffer_)) == (21, 21)
    assert set(buffer_.sample(99, np.random.default_rng(0)).reward.tolist()) == {1}


def test_the_users_rule_ends_rollouts(said):
    rule = {"terminated": lambda obs, action, next_obs: next_obs[:, 0] >= 3, "rollout_length": 5, "rollouts": 20}
    stage, _ = imagining(end="terminated", mbpo=rule)
    run(stage)
    rows = stage.imagined
    assert (rows.terminated.sum(), rows.truncated.sum(), rows.obs.max()) == (20, 0, 2)
    assert rows.discount.tolist() == np.where(rows.obs[:, 0] == 2, 0, 0.5).tolist()
    assert not any(said("disagrees"))
    run(imagining(mbpo=rule)[0])
    assert any(said("disagrees"))


def test_a_missing_or_misshapen_rule_is_refused():
    with pytest.raises(ConfigError, match="Set mbpo.terminated"):
        run(imagining(end="terminated")[0])
    with pytest.raises(ConfigError, match="should be a function of obs, action, next_obs"):
        imagining(mbpo={"terminated": lambda next_obs: next_obs[:, 0] >= 3})
    with pytest.raises(ConfigError, match="a bool for each"):
        run(imagining(mbpo={"terminated": lambda obs, action, next_obs: next_obs >= 3})[0])


def test_rollouts_follow_their_schedule_and_stale_ones_are_dropped():
    stage, _ = imagining("mbpo.rollout_length=[[0, 1], [20, 3]]", "mbpo.rollouts=1", "mbpo.keep_refits=2")
    held = []
    for env_step in (0, 9, 10, 20):
        run(stage, env_step=env_step)
        held.append(stage.imagined.reward.tolist())
    assert held == [[7], [7], [7, 8, 9], [8, 9, 10, 11, 12]]


def trained(preset, *assignments, env=Point):
    cfg = brief(preset, *TINY, "mbpo.refit_every=20", *assignments)
    return weights_sha256(briefly_trained(cfg, env)[0].get_weights())


def test_each_setting_takes_effect():
    own = "refit_every=99 rollouts=9 rollout_length=2 keep_refits=1 real_share=0.5 held_out_share=0.5"
    model = "members=6 elites=1 deterministic=true hidden_sizes=[5] learning_rate=0.1 batch_size=3 max_updates=3"
    changes = [*own.split(), *(f"model.{change}" for change in model.split())]
    untested = {*MbpoSettings.model_fields, *DynamicsSettings.model_fields}
    untested -= {change.partition("=")[0].removeprefix("model.") for change in changes}
    assert untested == {"model", "terminated", "patience"}  # which are tested above
    outcomes = [trained("ddpg"), trained("td3"), *(trained("ddpg", f"mbpo.{change}") for change in changes)]
    assert len(set(outcomes)) == len(outcomes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("dqn", "not with dqn"),
        ("sac policy.nstep=2", "policy.nstep"),
        ("sac replay.prioritized=true", "replay.prioritized"),
        ("sac her.copies=1", "with her"),
        ("sac reward_model.type=rnd", "reward_model"),
        ("sac mbpo.model.elites=8", "elites"),
        ("sac mbpo.rollout_length=0", "rollout_length"),
        ("td3 policy.action_noise=ornstein-uhlenbeck", "action_noise"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ConfigError, match=message):
        trained(*settings.split())


def test_it_refuses_observations_in_parts_and_a_scripts_reward_model():
    with pytest.raises(ConfigError, match="Box of floats"):
        trained("sac", env=lambda: Counter(in_dict=True))
    with pytest.raises(WiringError, match="imagined rows"):
        run(imagining()[0], m.reward_estimator({}, lambda batch: batch.reward))
