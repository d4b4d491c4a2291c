"""Every setting under `policy` takes effect, or is refused by name."""

import operator
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn

import middleware as m
from engine import ConfigError, ReplayBuffer, WiringError
from engine.checkpoint import weights_sha256
from engine.config.documents import expand, merge, to_easydict
from engine.config.parts import Part
from engine.config.schema import setting
from engine.config.types import Settings
from policies import A3CPolicy, DQNPolicy, Phase, PPOPolicy, build_policy, reads_settings
from policies.algorithms import BUILT_IN
from policies.q_learning.simple_q import q_network
from tests.helpers import Spy, config, episode, run
from tests.policies.batches import THREE, VECTOR
from tests.policies.continuous.test_continuous import Known, Line
from tests.policies.core.test_builder import FromLoss, reward_loss
from tests.policies.core.test_own_model import Wide
from tests.policies.recipes import (
    ALGORITHMS,
    CONTINUOUS,
    Q_LEARNERS,
    Strict,
    actions_for,
    brief,
    briefly_trained,
    counter_for,
)

# Another value for each setting. A new setting fails the test until it has one.
CHANGES = {
    "discount_factor": 0.5,
    "gae_lambda": 0.5,
    "q_lambda": 0.1,
    "nstep": 2,
    "double": False,
    "dueling": False,
    "distributional.atoms": 5,
    "distributional.low": -1,
    "distributional.high": 1,
    "noisy": True,
    "noise_scale": 0.1,
    "value_rescaling": False,
    "sequence.length": 3,
    "sequence.burn_in": 1,
    "sequence.overlap": 0,
    "bonus_head.discount_factor": 0.5,
    "bonus_head.env_weight": 9,
    "bonus_head.bonus_weight": 9,
    "model.type": Wide,
    "model.kwargs": {"width": 2},
    "model.compile": True,
    "model.encoder": "a3c",
    "model.share_encoder": False,
    "model.hidden_sizes": [3],
    "model.activation": {"tanh": "relu", "relu": "tanh"}.get,
    "model.critic_hidden_sizes": [5],
    "model.norm": lambda norm: "none" if norm == "layer" else "layer",
    "model.init": "orthogonal",
    "model.memory": "gru",
    "model.memory_size": 3,
    "model.initial_std": 0.5,
    "normalize.observations": True,
    "normalize.rewards": True,
    "collect.steps_per_env": 15,
    "collect.episodes": 3,
    "explore.epsilon": 0.1,
    "vtrace.rho_clip": 0.5,
    "vtrace.c_clip": 0.5,
    "vtrace.trace_lambda": 0.5,
    "learn.learning_rate": 0.01,
    "learn.adam_epsilon": 0.1,
    "learn.optimizer.type": "rmsprop",
    "learn.optimizer.betas": [0.1, 0.2],
    "learn.optimizer.eps": 0.1,
    "learn.optimizer.weight_decay": 0.5,
    "learn.optimizer.momentum": 0.5,
    "learn.optimizer.alpha": 0.5,
    "learn.grad_clip": 1e-3,
    "learn.batch_size": 5,
    "learn.epochs": 3,
    "learn.mean_baseline": False,
    "learn.entropy_weight": 0.5,
    "learn.value_weight": 2,
    "learn.value_clip": 1e-3,
    "learn.clip_range": 1e-3,
    "learn.ratio_cap": 0.5,
    "learn.kl_weight": 5,
    "learn.kl_target": 1e-3,
    "learn.target_kl": 1e-12,
    "learn.standardize_advantages": False,
    "learn.sequence_length": 2,
    "learn.updates_per_step": 0.2,
    "learn.warmup_steps": 30,
    "learn.target_period": 3,
    "learn.target_period_unit": "env_steps",
    "learn.target_tau": 0.5,
    "twin": operator.not_,
    "critics": 3,
    "auto_temperature": False,
    "backup_entropy": operator.not_,
    "action_noise": "ornstein-uhlenbeck",
    "explore.random_steps": 15,
    "explore.correlation": 0.9,
    "explore.sigma": 0.5,
    "explore.theta": 0.9,
    "learn.actor_learning_rate": 0.01,
    "learn.actor_period": 3,
    "learn.target_noise": 0.4,
    "learn.target_noise_clip": 0.01,
    "learn.temperature": 0.1,
    "learn.target_entropy": 3,
}
# These are functions of the usual value.
RELATIVE = {"model.activation", "model.norm", "twin", "backup_entropy"}
NEEDS = {
    "learn.target_kl": {"learn.epochs": 3},  # the first update of a batch finds a divergence of 0
    **{f"learn.optimizer.{key}": {"learn.optimizer.type": "rmsprop"} for key in ("momentum", "alpha")},
    "model.init": {"model.init": "uniform"},  # auto is one of the two
    "model.share_encoder": {"model.encoder": f"{__name__}:Dense"},  # one with weights
    "bonus_head": {"bonus_head": {}},
    "distributional": {"distributional": {}},
    "noise_scale": {"noisy": True},
    "explore.theta": {"action_noise": "ornstein-uhlenbeck"},
    "learn.target_noise_clip": {"learn.target_noise": 0.2},
}
# `type` chooses the algorithm, and the ladder needs several collectors, so the tests of roles have it.
ELSEWHERE = {"type", "epsilon_ladder"}


class Dense(torch.nn.Linear):
    def __init__(self, observation_space):
        super().__init__(observation_space.shape[0], 3)


class WideMemory(Wide):
    def initial_state(self):
        return torch.zeros(3)

    def encode(self, obs):
        return obs

    def remember(self, encoded, state):
        return encoded + state, encoded


def known(outputs):
    return lambda *spaces: Known([0] * outputs, Line(0, 1))


OWN_MODELS = {"r2d2": WideMemory, "ddpg": known(2), "td3": known(2), "sac": known(4)}


def keys(settings, prefix=""):
    for name, field in settings.model_fields.items():
        kinds = [field.annotation, *getattr(field.annotation, "__args__", ())]
        group = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)), None)
        yield from keys(group, f"{prefix}{name}.") if group not in (None, Part) else [prefix + name]


@cache
def usual(preset):
    often = ["policy.learn.target_period=5", "policy.learn.target_period_unit=updates"]
    often *= "learn.target_period" in keys(BUILT_IN[preset][1])
    often += ["policy.learn.updates_per_step=0.3"] * (preset in (*Q_LEARNERS, *CONTINUOUS))
    return brief(preset, "policy.model.hidden_sizes=[4]", "policy.learn.learning_rate=0.1", *often)


def outcome(preset, changes):
    cfg = to_easydict(merge(usual(preset), expand({"policy": changes})))
    cfg.policy = BUILT_IN[preset][1].check(cfg.policy, "policy").model_dump()
    policy, _ = briefly_trained(cfg, partial(Strict, VECTOR, actions_for(preset)))
    return weights_sha256(policy.model.state_dict())


@pytest.mark.parametrize("preset", ALGORITHMS)
def test_each_setting_changes_the_trained_weights_or_is_refused_by_name(preset):
    walk(preset, keys(BUILT_IN[preset][1]), outcome, usual(preset))


def walk(preset, names, outcome, cfg, changes=CHANGES, unfit=()):
    """`outcome(preset, changes)` tells apart the weights that `cfg` trains with and without each setting changed."""
    plain, ignored, refused = outcome(preset, {}), [], {}
    assert outcome(preset, {}) == plain
    for key in sorted(set(names) - ELSEWHERE):
        value = changes[key]
        base = NEEDS.get(key) or NEEDS.get(key.partition(".")[0], {})
        if key in RELATIVE:
            value = value(setting(cfg.policy, key))
        if key == "model.type":
            value, base = OWN_MODELS.get(preset, Wide), {"model.hidden_sizes": BUILT_IN[preset][1]().model.hidden_sizes}
        before = outcome(preset, base) if base else plain
        try:
            ignored += [key] * (outcome(preset, {**base, key: value}) == before)
        except ConfigError as error:
            refused[key] = str(error)
    assert ignored == []
    assert [key for key, message in refused.items() if key.rpartition(".")[2] not in message] == []
    # Each of these needs another setting, or other spaces.
    assert refused.keys() <= {
        *("model.kwargs", "model.compile", "model.encoder", "model.memory_size", "model.initial_std"),
        *("collect.episodes", "learn.sequence_length", *unfit),
    }


def by_sgd(policy):
    return [Phase("model", reward_loss, policy.model.parameters(), torch.optim.SGD)]


@reads_settings("model.hidden_sizes")
def as_wide_as_asked(policy):
    return Wide(VECTOR, THREE, *policy.cfg.model.hidden_sizes or [4])


def one_layer(policy):
    return nn.Linear(3, 3)


@pytest.mark.parametrize(
    ("policy_class", "key", "value", "reason"),
    [
        (partial(DQNPolicy, model=nn.Linear(3, 3)), "model.hidden_sizes", [5], "your own network.*hidden_sizes=null"),
        (partial(DQNPolicy, model=nn.Linear(3, 3)), "dueling", False, "your own network"),
        (DQNPolicy.with_updates(make_model=one_layer), "model.activation", "tanh", "make_model that does not read it"),
        (DQNPolicy.with_updates(make_model=one_layer), "dueling", False, "make_model that does not read it"),
        (A3CPolicy.with_updates(make_model=one_layer), "model.memory", "lstm", "does not read it.*memory=none"),
        (build_policy("Plain", trains_on="replay", loss_fn=reward_loss), "learn.target_tau", 0.5, "no target network"),
        (FromLoss.with_updates(optimizer_fn=by_sgd), "learn.adam_epsilon", 0.1, "does not use Treadle's Adam"),
        (FromLoss.with_updates(optimizer_fn=by_sgd), "learn.optimizer.type", "radam", "does not use Treadle's Adam"),
        (DQNPolicy.with_updates(make_model=as_wide_as_asked), "model.norm", "layer", "does not read it.*norm=none"),
        (DQNPolicy.with_updates(make_model=q_network), "noisy", True, "make_model that does not read it"),
        (FromLoss.with_updates(gradients_fn=None), "learn.grad_clip", 1, "clips no gradients"),
        (build_policy("Counts", update_fn=print), "learn.grad_clip", 1, "clips no gradients"),
        (PPOPolicy, "learn.sequence_length", 4, "has no memory"),
    ],
)
def test_a_setting_that_this_policy_would_never_read_is_refused(policy_class, key, value, reason):
    with pytest.raises(ConfigError, match=f"policy.{key} would have no effect: .*{reason}"):
        policy_class(VECTOR, THREE, expand({key: value}))


@pytest.mark.parametrize("read", [lambda model: model.hidden_sizes, lambda model: dict(model)["hidden_sizes"]])
def test_a_users_make_model_may_read_the_networks_settings(read):
    def network(policy):
        return Wide(VECTOR, THREE, *read(policy.cfg.model))

    policy = PPOPolicy.with_updates(make_model=network)(VECTOR, THREE, {"model": {"hidden_sizes": [5]}})
    assert (policy.model.actor.in_features, policy.cfg.model.hidden_sizes) == (5, (5,))


def test_what_a_make_model_declares_is_let_through():
    policy = PPOPolicy.with_updates(make_model=as_wide_as_asked)(VECTOR, THREE, {"model": {"hidden_sizes": [5]}})
    assert policy.model.actor.in_features == 5


@pytest.mark.parametrize("preset", ALGORITHMS)
def test_a_rate_schedule_is_in_the_optimiser_at_each_step(preset):
    cfg = brief(preset, "policy.learn.learning_rate=[[0, 0.001], [100, 0]]", "env.num_envs=1")
    rates = []
    last = [lambda ctx: rates.append(ctx.train_output["critic/" * (preset in CONTINUOUS) + "learning_rate"])]
    policy, task = briefly_trained(cfg, partial(counter_for, preset, 5), iterations=5, last=last)
    assert task.ctx.env_step == 50
    assert all(each.learning_rate.item() == pytest.approx(0.0005) for each in policy.optimizers.values())
    assert rates == pytest.approx([9e-4, 8e-4, 7e-4, 6e-4, 5e-4])


def test_ppo_with_65_rows_and_minibatches_of_64_gives_no_nan():
    cfg = brief("ppo", "env.num_envs=1", "policy.collect.steps_per_env=65", "policy.learn.batch_size=64")
    policy, task = briefly_trained(cfg, partial(Strict, VECTOR, THREE), iterations=1)
    assert task.ctx.train_iter == 2 * 2
    assert np.isfinite(list(task.ctx.train_output.values())).all()
    assert all(weight.isfinite().all() for weight in policy.get_weights().values())


def test_loading_keeps_adapted_coefficients_and_takes_the_others_from_the_new_settings():
    saved = PPOPolicy(VECTOR, THREE, {"learn": {"kl_target": 0.01, "learning_rate": [[0, 0.001], [100, 0]]}})
    saved.advance(50)
    saved.end_training_pass({"kl": 1})
    changed = {"kl_target": 0.01, "learning_rate": [[0, 0.001], [200, 0]], "clip_range": 0.1}
    resumed = PPOPolicy(VECTOR, THREE, {"learn": changed})
    resumed.load_state_dict(saved.state_dict())
    values = [getattr(resumed.coefs, name).item() for name in ("kl_weight", "learning_rate", "clip_range")]
    assert values == pytest.approx([0.3, 0.00075, 0.1])


def test_epochs_are_refused_where_each_rollout_gives_one_gradient():
    policy = PPOPolicy(VECTOR, THREE)
    with pytest.raises(WiringError, match="policy.learn.epochs=10 would have no effect"):
        run(m.gradient_worker(policy), m.gradient_applier(policy), trajectories=None)


@pytest.mark.parametrize("looped", [False, True])
def test_an_update_ratio_that_no_loop_holds_is_pointed_out(looped, said):
    cfg, buffer_ = config("dqn", "policy.learn.updates_per_step=0.5"), ReplayBuffer(4)
    buffer_.push(episode([1]))
    stages = m.replay_sampler(cfg, buffer_), m.trainer(cfg, Spy())
    run(lambda ctx: None, *([m.update_loop(cfg, *stages)] if looped else stages))
    assert any(said("updates_per_step, but the trainer is in no update_loop")) != looped
