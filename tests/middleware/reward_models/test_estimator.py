from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from engine import ReplayBuffer, TreadleError, checkpoint, make_batch, replace_columns
from middleware import (
    RndRewardModel,
    StepCollector,
    data_pusher,
    nstep_reward_enhancer,
    postprocessor,
    replay_sampler,
    reward_estimator,
    trainer,
    update_loop,
)
from middleware.reward_models.combined import Combined
from policies import PPOPolicy
from tests.helpers import Spy, config, counters, episode, fragment, listed, run


def returns_a_bonus(batch):
    return torch.full_like(batch.reward, 10)


def returns_a_batch(batch):
    return replace_columns(batch, reward=batch.reward + 10)


def edits_its_input(batch):
    batch.reward += 10
    batch.obs += 77


class Replacing:
    replaces_reward = True

    def estimate(self, batch):
        return batch.reward.numpy() + 10


MODELS = [returns_a_bonus, returns_a_batch, edits_its_input, Replacing()]


def learned_from(rows, model, *assignments, steps=3, **options):
    """What the learner is given, and what replay holds afterwards."""
    cfg, buffer_, policy = config("dqn", *assignments), ReplayBuffer(10), Spy()
    buffer_.push(rows)
    estimator = reward_estimator(cfg, model, **options)
    run(replay_sampler(cfg, buffer_), estimator, nstep_reward_enhancer(cfg), trainer(cfg, policy), steps=steps)
    return policy.batches, buffer_.gather(np.arange(len(buffer_)))


@pytest.mark.parametrize("model", MODELS)
def test_the_estimate_reaches_the_learner_and_replay_is_unchanged(model):
    batches, stored = learned_from(episode([1]), model)
    assert [listed(batch, "reward", "env_reward", "obs") for batch in batches] == [[11, 1, 0]] * 3
    assert listed(stored, "reward", "obs") == [1, 0]


@pytest.mark.parametrize("model", MODELS)
def test_each_step_of_a_window_gets_its_bonus(model):
    batches, _ = learned_from(episode([1, 2, 4], "terminated"), model, "policy.nstep=3", steps=40)
    seen = {tuple(listed(batch, "obs", "reward", "env_reward")) for batch in batches}
    assert seen == {(0, 20.5, 3), (1, 19, 4), (2, 14, 4)}


@pytest.mark.parametrize(
    ("model", "options", "reward"),
    [
        (returns_a_bonus, {"weight": 0.5}, 6),
        (returns_a_batch, {"weight": 0.5}, 6),
        (returns_a_bonus, {"weight": 0}, 1),
        (returns_a_bonus, {"mode": "replace"}, 10),
        (Replacing(), {"mode": "add"}, 12),
        (None, {}, 1),
    ],
)
def test_weight_and_mode(model, options, reward):
    assert listed(learned_from(episode([1]), model, **options)[0][0], "reward") == reward


def test_the_weight_comes_from_the_config_and_can_be_scheduled():
    cfg = config("ppo", reward_model={"type": returns_a_bonus, "weight": [[0, 0], [100, 1]]})
    ctx = run(reward_estimator(cfg, returns_a_bonus), train_data=make_batch(episode([1])), env_step=25)
    assert listed(ctx.train_data, "reward") == 3.5


@pytest.mark.parametrize(
    ("model", "message"),
    [(lambda batch: batch.obs, r"one number for each of 1 rows.*\[1, 1\]"), (lambda batch: batch.reward / 0, "NaN")],
)
def test_a_bad_estimate_is_an_error(model, message):
    with pytest.raises(TreadleError, match=message):
        learned_from(episode([1]), model)


@pytest.mark.parametrize("model", MODELS)
def test_on_policy_the_bonus_reaches_the_advantages_but_not_the_reported_return(model):
    cfg = config("ppo", "policy.collect.steps_per_env=2", "policy.gae_lambda=1")
    envs = counters(cfg, 2, 2)
    policy = PPOPolicy(envs.observation_space, envs.action_space, cfg.policy)
    ctx = run(StepCollector(cfg, policy, envs), reward_estimator(cfg, model), postprocessor(cfg, policy))
    assert listed(ctx.train_data, "value_target") == pytest.approx([11 + 12 / 2, 12] * 2)
    assert ctx.metrics["collect/return"] == [3, 3]


@pytest.mark.parametrize("ratio", [0.25, 3])
def test_fresh_data_is_observed_once_in_order_however_many_updates_there_are(ratio):
    class Watcher:
        observed, updates = (), 0

        def observe(self, trajectories):
            self.observed += (trajectories.obs.item(),)

        def estimate(self, batch):
            return batch.reward

        def update(self, batch):
            self.updates += 1

    settings = ("policy.collect.steps_per_env=1", f"policy.learn.updates_per_step={ratio}")
    cfg, model, buffer_ = config("dqn", *settings, "policy.learn.warmup_steps=2"), Watcher(), ReplayBuffer(10)
    loop = update_loop(cfg, replay_sampler(cfg, buffer_), reward_estimator(cfg, model))
    run(StepCollector(cfg, Spy(), counters(cfg, 99)), data_pusher(cfg, buffer_), loop, steps=6)
    assert (model.observed, model.updates) == ((0, 1, 2, 3, 4, 5), 4 * ratio)


def rnd(*assignments):
    return RndRewardModel(config("dqn", "reward_model.type=rnd", *assignments), spaces.Box(0, 100, (1,)))


def test_rnd_by_hand():
    model = rnd("reward_model.hidden_sizes=[]", "reward_model.features=1", "reward_model.discount_factor=0.5")
    with torch.no_grad():
        model.networks.fixed.layers[0].weight.fill_(1)
        model.networks.predictor.layers[0].weight.fill_(3)
    # Observations 1 and 2 standardise to -1 and 1, so each error is (2 * 1) ** 2.
    # Its returns are 4 and 4 + 4 / 2, which run on across the episode's end. Their deviation is 1.
    model.observe(fragment(episode([0, 0], terminated=np.array([True, False]))))
    batch = make_batch({"next_obs": np.float32([[1.5], [2], [2.5], [100]])})
    assert model.estimate(batch).tolist() == pytest.approx([0, 4, 16, 100], rel=1e-5)  # the last is clipped at 5


def test_rnds_bonus_fades_on_what_it_has_seen_and_its_fixed_network_never_changes():
    model, cfg = rnd(), config()
    model.observe(fragment(episode([0] * 10)))
    fixed = [parameter.clone() for parameter in model.networks.fixed.parameters()]
    seen, unseen = make_batch(episode([0])), make_batch(episode([0], start=9))
    first = model.estimate(seen).item()
    run(reward_estimator(cfg, model), steps=200, train_data=seen)
    assert model.estimate(seen).item() < min(first, model.estimate(unseen).item()) / 100
    assert all(map(torch.equal, fixed, model.networks.fixed.parameters()))


def test_rnd_carries_on_from_its_saved_state(tmp_path):
    def practise(model):
        model.observe(fragment(episode([0] * 10)))
        model.update(make_batch(episode([0] * 10)))
        return model.estimate(make_batch(episode([0] * 3))).tolist()

    original, restored = rnd("reward_model.batch_size=4"), rnd("reward_model.batch_size=4", "seed=1")
    practise(original)
    restored.load_state_dict(checkpoint.load(checkpoint.save(tmp_path, 0, original.state_dict())))
    assert practise(restored) == practise(original)


@pytest.mark.parametrize(("mode", "targets"), [("add", [1 + 2 / 2, 2]), ("replace", [10 + 10 / 2, 10])])
def test_a_bonus_head_takes_only_what_was_added(mode, targets, said):
    cfg = config("ppo", "policy.collect.steps_per_env=2", "policy.gae_lambda=1", "policy.bonus_head.env_weight=1")
    envs = counters(cfg, 2)
    policy = PPOPolicy(envs.observation_space, envs.action_space, cfg.policy)
    estimator = reward_estimator(cfg, returns_a_bonus, mode=mode)
    batch = run(StepCollector(cfg, policy, envs), estimator, postprocessor(cfg, policy)).train_data
    assert listed(batch, "value_target") == pytest.approx(targets)
    assert listed(batch, "bonus") == [10 * (mode == "add")] * 2
    assert any(said("policy.bonus_head gets no bonus")) == (mode == "replace")


@pytest.mark.parametrize(("model", "warnings"), [(edits_its_input, []), (lambda batch: None, [True])])
def test_a_model_that_never_gives_anything_is_pointed_out(model, warnings, said):
    learned_from(episode([1]), model)
    assert said("lack a `return`") == warnings


def applied(**members):
    model = SimpleNamespace(**{"name": "own", "estimate": returns_a_bonus, **members})
    return run(reward_estimator(config("ppo"), model), trajectories=fragment(episode([1, 2])))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("result", [0.5, {"loss": torch.tensor(0.5, requires_grad=True)}])
def test_the_loss_that_an_update_returns_is_logged(result):
    assert applied(update=lambda batch: result).metrics["reward/own/loss"] == [0.5]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"estimate": lambda batch: {"bonus": batch.reward}}, "no `reward`"),
        ({"estimate": lambda batch: [None, None]}, "estimate should be numeric"),
        ({"estimate": lambda batch: (batch.reward, {"loss": 1})}, "numeric .got tuple"),
        ({"update": lambda batch: {"loss": batch.reward}}, "one number as its stat `loss`"),
        ({"update": lambda batch: {"phase": "early"}}, "`phase` should be numeric"),
        ({"observe": lambda fresh: {"visits": fresh.reward}}, "if it has records_columns"),
        ({"observe": lambda fresh: None, "records_columns": True}, "got NoneType"),
        ({"observe": lambda fresh: {"visits": [1, 2]}, "records_columns": True}, r"shape that begins \[2, 1\]"),
        ({"observe": lambda fresh: {"reward": fresh.reward}, "records_columns": True}, "a name of its own"),
    ],
)
def test_a_model_that_breaks_the_contract_is_told_how(members, message):
    with pytest.raises(TreadleError, match=message):
        applied(**members)


def test_a_model_in_a_list_that_could_not_resume_is_refused_at_once():
    with pytest.raises(TreadleError, match="own has state_dict but no load_state_dict"):
        Combined({"own": SimpleNamespace(state_dict=dict)})
