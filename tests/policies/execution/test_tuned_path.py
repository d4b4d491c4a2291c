"""The compiled update and compiled acting, held against eager torch."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from engine import ConfigError, task
from engine.compiler.compilers import native_program
from engine.compiler.native.building import missing_compiler
from engine.data.batch import to_tensors
from engine.data.columns import Columns, select
from policies import (
    A2CPolicy,
    APPOPolicy,
    CQLPolicy,
    DDPGPolicy,
    DQNPolicy,
    IMPALAPolicy,
    Loss,
    PGPolicy,
    Phase,
    PPOPolicy,
    PQNPolicy,
    SACPolicy,
    SimpleQPolicy,
    TD3Policy,
)
from policies.execution import compiled as compiling
from policies.q_learning.simple_q import simple_q_loss
from tests.policies.batches import THREE, VECTOR, observations, random_batch
from tests.policies.networks.test_encoders import Encoder
from tests.policies.recipes import Strict, brief, briefly_trained

pytestmark = pytest.mark.skipif(missing_compiler() is not None, reason="needs a C++ compiler")

FALLING = [[0, 3e-3], [1000, 1e-4]]
MIXED = spaces.Dict(
    pixels=spaces.Box(0, 255, (2, 2), np.uint8),
    wide=spaces.Box(-1, 1, (2,), np.float64),
    values=spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
    action_mask=spaces.Box(np.int8([0, 1, 0]), 1, dtype=np.int8),
)
MASKED = spaces.Dict(position=VECTOR, action_mask=spaces.Box(np.int8([1, 0, 0, 1, 0, 0, 1]), 1, dtype=np.int8))
ARM = spaces.Dict(angles=spaces.Box(0, 4, (2,)), grip=spaces.MultiBinary(2), tool=spaces.Discrete(3, start=1))


BOUNDED = spaces.Box(np.float32([0, -1]), np.float32([10, 3]))


def delayed_phases(policy):
    first, *rest = policy.model.body.layers
    return [
        Phase("head", simple_q_loss, nn.ModuleList(rest).parameters()),
        Phase("trunk", simple_q_loss, first.parameters(), every=2),
    ]


Delayed = SimpleQPolicy.with_updates("Delayed", optimizer_fn=delayed_phases, compile=True)
SOFT_TARGET = {"target_tau": 0.1, "target_period": 1, "target_period_unit": "updates"}
CASES = {
    "pg": (PGPolicy, VECTOR, THREE, {"entropy_weight": FALLING}),
    "ppo": (PPOPolicy, VECTOR, THREE, {"clip_range": [[0, 0.2], [1000, 0.01]], "kl_target": 1e-5, "value_clip": 0.2}),
    "ppo-continuous": (PPOPolicy, VECTOR, spaces.Box(-1, 1, (2,)), {"entropy_weight": 0.01}),
    "a2c": (A2CPolicy, VECTOR, ARM, {"entropy_weight": FALLING}),
    "impala": (IMPALAPolicy, MASKED, spaces.MultiDiscrete([2, 2, 3]), {"value_weight": FALLING}),
    "impala-images": (IMPALAPolicy, spaces.Box(0, 255, (12, 12, 3), np.uint8), THREE, {}),
    "appo": (APPOPolicy, VECTOR, spaces.Box(-1, 1, (2,)), {"clip_range": 0.02, "ratio_cap": 1.01, "kl_target": 1e-5}),
    "simple-q": (SimpleQPolicy, VECTOR, THREE, {"target_period": 300, "grad_clip": 0.1}),
    "dqn": (DQNPolicy, MIXED, spaces.Discrete(3, start=-1), SOFT_TARGET),
    "rainbow": (DQNPolicy, MIXED, spaces.Discrete(3, start=-1), SOFT_TARGET),
    "pqn": (PQNPolicy, spaces.Dict(grid=spaces.Box(0, 1, (4, 4, 2), bool), place=VECTOR), THREE, {}),
    "td3": (TD3Policy, VECTOR, BOUNDED, {"target_noise": FALLING, "target_tau": 0.1}),
    "sac": (SACPolicy, VECTOR, BOUNDED, {"target_entropy": 1, "actor_learning_rate": 1e-3}),
    "sac-discrete": (SACPolicy, MIXED, spaces.Discrete(3, start=-1), {}),
    "cql": (CQLPolicy, VECTOR, BOUNDED, {"action_samples": 2}),
    "two-phases": (Delayed, VECTOR, THREE, SOFT_TARGET),
    "own-encoder": (DQNPolicy, MIXED, THREE, {"optimizer": {"type": "radam", "weight_decay": 0.1}}),
    "batch-norm": (DDPGPolicy, VECTOR, BOUNDED, {"optimizer": {"type": "rmsprop", "eps": 0.1, "momentum": 0.5}}),
}
NORMALISED = {"dqn", "impala"}
SWITCHES = {"rainbow": {"noisy": True, "distributional": {"atoms": 11, "low": -2, "high": 2}}}
SWITCHES |= {case: {"model": {"hidden_sizes": [16]}} for case in ("td3", "sac", "sac-discrete", "cql")}
SWITCHES["td3"] |= {"explore": {"random_steps": 0, "epsilon": 0.3}}
SWITCHES["pqn"] = {"model": {"encoder": {"type": "minatar", "kwargs": {"features": 8}}, "hidden_sizes": [8]}}
SWITCHES["cql"] |= {"lagrangian": True, "cloning_steps": 5}
SWITCHES["own-encoder"] = {"model": {"encoder": Encoder, "hidden_sizes": [8], "norm": "layer", "activation": "gelu"}}
SWITCHES["batch-norm"] = {"critics": 3, "model": {"hidden_sizes": [8], "norm": "batch", "activation": "leaky_relu"}}


def count(policy, seed):
    """Move the policy's statistics, if it has any."""
    if policy.normalizer is not None:
        policy.normalizer.count_observations(
            policy.normalizer.boxes_of(observations(policy.observation_space, 5, seed))
        )
        policy.normalizer.count_returns(np.float32([1, seed]))


def pair(case):
    policy_class, observation_space, action_space, learn = CASES[case]
    cfg = {"learn": {"learning_rate": FALLING, "adam_epsilon": 1e-5, **learn}, **SWITCHES.get(case, {})}
    if case == "batch-norm":
        del cfg["learn"]["adam_epsilon"]
    cfg["normalize"] = dict.fromkeys(["observations", "rewards"], case in NORMALISED)
    return [policy_class(observation_space, action_space, cfg, seed=0, compile=mode) for mode in (False, True)]


@pytest.fixture
def compiled_calls(monkeypatch):
    """Counts the updates that really ran compiled code."""
    calls = []

    def counting(function, example, *checking):
        compiled = native_program(function, example, *checking)
        if "reward" not in example:  # it is for acting
            return compiled
        left = map(str, compiled._program.left_to_torch)
        assert [each for each in left if not re.search("convolution", each)] == []
        return lambda batch: calls.append(1) or compiled(batch)

    monkeypatch.setattr(compiling, "native_program", counting)
    return calls


@pytest.mark.parametrize("case", CASES)
def test_compiled_equals_eager_update_for_update(case, compiled_calls):
    eager, compiled = pair(case)
    for step in range(12):
        if step == 3:
            saved = eager.state_dict()
        if step == 9:  # loading must reach the tensors that the compiled code holds
            eager.load_state_dict(saved)
            compiled.load_state_dict(saved)
        if step == 5:  # this rebinds each parameter's .data
            for policy in (eager, compiled):
                flat = nn.utils.parameters_to_vector(policy.model.parameters()).detach() / 2
                nn.utils.vector_to_parameters(flat, policy.model.parameters())
        for policy in (eager, compiled):
            count(policy, step)
        batch = random_batch(eager, rows=7 if step == 6 else 32, seed=step)
        compiled.rng.bit_generator.state = eager.rng.bit_generator.state  # which acting has moved on
        for _ in range(2):  # so that PPO's ratio moves off 1
            stats = []
            for policy in (eager, compiled):
                policy.advance(100 * step)
                stats.append(policy.learn_on_batch(batch))
                policy.end_training_pass(stats[-1])
            torch.testing.assert_close(*stats, rtol=1e-3, atol=2e-5)
            for part in ("weights", "targets"):
                torch.testing.assert_close(eager.state_dict()[part], compiled.state_dict()[part], rtol=0, atol=2e-5)
    assert len(compiled_calls) == 22  # all but the odd-sized batch


def test_compiled_equals_eager_on_sequences(compiled_calls):
    layout = "policy.sequence.length=2", "policy.sequence.burn_in=1", "policy.nstep=2"
    cfg, batches = brief("r2d2", *layout, policy={"learn": {"adam_epsilon": 1e-5, **SOFT_TARGET}}), []
    env = partial(Strict, VECTOR, THREE, masked=True)
    eager, _ = briefly_trained(cfg, env, iterations=6, last=[lambda ctx: batches.append(ctx.train_data)])
    compiled = type(eager)(eager.observation_space, THREE, cfg.policy, compile=True)
    compiled.load_state_dict(eager.state_dict())
    for batch in batches:
        torch.testing.assert_close(eager.learn_on_batch(batch), compiled.learn_on_batch(batch), rtol=1e-3, atol=2e-5)
    for part in ("weights", "targets"):
        torch.testing.assert_close(eager.state_dict()[part], compiled.state_dict()[part], rtol=0, atol=2e-5)
    assert len(compiled_calls) == 6


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("rows", [1, 40])
def test_lean_acting_equals_eager_and_follows_the_weights(case, rows):
    eager, compiled = pair(case)
    for seed, explore in enumerate([True, False, True, False]):
        source = type(eager)(eager.observation_space, eager.action_space, eager.cfg.model_dump(), seed=seed)
        count(source, seed)
        weights = source.get_weights()
        obs, results = observations(eager.observation_space, rows, seed), []
        for policy in (eager, compiled):
            if seed == 2:
                for parameter in policy.model.parameters():
                    parameter.data = parameter.data.clone()
            policy.set_weights(weights)
            policy.advance(5000)
            action, _, extras = policy.compute_actions(obs, explore=explore)
            results.append({"action": action, **extras})
        torch.testing.assert_close(*results)
        assert len(action) == rows
    assert (eager.compile_plan.compiles_acting, compiled.compile_plan.compiles_acting) == (False, True)


def learn_twice(policy):
    policy.prepare()
    return [policy.learn_on_batch(random_batch(policy))["loss"] for _ in range(2)]


def test_without_a_compiler_it_says_so_once_and_runs_eagerly(monkeypatch, said, compiled_calls):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with task.start({"seed": 0}):
        policy = DQNPolicy(VECTOR, THREE, seed=0)
    assert learn_twice(policy) == learn_twice(DQNPolicy(VECTOR, THREE, seed=0, compile=False))
    assert (said("no C++ compiler"), compiled_calls) == ([True], [])
    with pytest.raises(ConfigError, match=r"no C\+\+ compiler.*run.compile=auto"):
        DQNPolicy(VECTOR, THREE, compile=True)


@pytest.mark.parametrize(("run", "compiles"), [({}, True), ({"env_steps": 500}, False), ({"compile": False}, False)])
def test_compiling_is_the_default_for_runs_long_enough_to_repay_it(run, compiles):
    with task.start({"run": run}):
        compile_plan = DQNPolicy(VECTOR, THREE).compile_plan
    assert (compile_plan.compiles, compile_plan.compiles_acting) == (compiles, compiles)


@pytest.mark.parametrize(
    ("sizes", "compiled"), [([30, 31, 32, 30, 32], [32]), ([30, 31] * 60, []), ([30] * 99, []), ([30] * 101, [30])]
)
def test_only_the_configured_or_a_steady_batch_size_is_compiled(sizes, compiled, monkeypatch):
    seen = []

    def noting(update, batch, *checking):
        seen.append(len(batch.reward))
        return lambda batch: update(to_tensors(batch))

    monkeypatch.setattr(compiling, "native_program", noting)
    with task.start({"seed": 0}):
        policy = DQNPolicy(VECTOR, THREE, {"learn": {"batch_size": 32}})
    batch = to_tensors(random_batch(policy))
    for size in sizes:
        policy.learn_on_batch(select(batch, slice(size)))
    assert seen == compiled


def test_a_users_loss_and_model_are_compiled_until_a_value_that_they_read_changes(said, compiled_calls):
    factors = [1.0]

    def scaled(policy, batch):
        return Loss(simple_q_loss(policy, batch).value * factors[0])

    with task.start({"run": {"compile": True}}):
        policy = DQNPolicy.with_updates(loss_fn=scaled)(VECTOR, THREE, model=nn.Linear(3, 3))
    learn_twice(policy)
    assert (compiled_calls, policy.compile_plan.compiles_acting, said("eagerly")) == ([1, 1], True, [])
    factors[0] = 0.0
    assert (learn_twice(policy), said("runs eagerly: it reads `factors`")) == ([0, 0], [True])


def test_compile_false_keeps_a_hook_eager_until_it_is_replaced(said, compiled_calls):
    refusing = DQNPolicy.with_updates(loss_fn=simple_q_loss, compile=False).with_updates(stats_fn=lambda *_: {})
    with task.start({"run": {"compile": True}}):
        policy, other = refusing(VECTOR, THREE), refusing.with_updates(loss_fn=simple_q_loss)(VECTOR, THREE)
    learn_twice(policy)
    assert (compiled_calls, said("compile is false for your own loss_fn")) == ([], [True])
    assert (policy.compile_plan.compiles_acting, other.compile_plan.compiles) == (True, True)


def test_only_code_given_with_compile_true_can_stop_a_run(said):
    def peeking(policy, batch):
        return simple_q_loss(policy, batch).value * batch.weight.mean().item()

    with task.start({"run": {"compile": True}}):
        tried, insisted, eager = (
            SimpleQPolicy.with_updates(loss_fn=peeking, compile=given)(VECTOR, THREE, seed=0)
            for given in (None, True, False)
        )
    assert learn_twice(tried) == learn_twice(eager)
    assert said(f"number (line {peeking.__code__.co_firstlineno + 1} of test_tuned_path.py).") == [True, False]
    with pytest.raises(ConfigError, match="Cannot compile"):
        learn_twice(insisted)


def test_a_hook_that_fills_a_cache_stays_eager_by_default_so_that_a_resumed_run_rounds_alike(said):
    cache = {}

    def caching(policy, batch):
        return simple_q_loss(policy, batch).value * cache.setdefault("factor", 2)

    with task.start({"run": {"compile": True}}):
        policy = SimpleQPolicy.with_updates(loss_fn=caching)(VECTOR, THREE)
    learn_twice(policy)
    assert (policy.compile_plan.compiles, said("it changes `cache`")) == (False, [True])


@pytest.mark.parametrize(("rows", "compiles"), [(32, False), (8192, True)])
def test_auto_compiles_a_few_large_updates_from_the_first(rows, compiles, monkeypatch):
    seen = []
    monkeypatch.setattr(compiling, "native_program", lambda update, *_: seen.append(1) or update)
    with task.start({"run": {"env_steps": 50 * rows}, "env": {"num_envs": rows // 32}}):
        policy = A2CPolicy(VECTOR, THREE, {"collect": {"steps_per_env": 32}})
    policy._updater._compiled.find(Columns(obs=np.zeros((rows, 3))))
    assert seen == [1] * compiles


def test_a_loss_that_cannot_be_traced_falls_back_aloud_with_nothing_changed(said):
    def peeking(policy, batch):
        return simple_q_loss(policy, batch).value * batch.weight.mean().item()

    peeker = SimpleQPolicy.with_updates(loss_fn=peeking, compile=True)
    with task.start({"seed": 0}):
        policy = peeker(VECTOR, THREE, seed=0)
    assert learn_twice(policy) == learn_twice(peeker(VECTOR, THREE, seed=0, compile=False))
    assert said("runs eagerly: compiling failed") == [True]


def test_a_model_that_cannot_be_traced_acts_through_torch(said):
    class Peeking(nn.Linear):
        def forward(self, obs):
            return super().forward(obs) * (1 if obs.sum() > 0 else -1)

    model, obs = Peeking(3, 3), observations(VECTOR, 20)
    actions = DQNPolicy(VECTOR, THREE, model=model, compile=True).compute_actions(obs, explore=False)[0]
    assert actions.tolist() == model(torch.from_numpy(obs)).argmax(1).tolist()
    assert said("acts through torch") == [True]
