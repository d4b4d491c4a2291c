"""Updates and acting as CUDA graphs, held against eager torch."""

import itertools
import os
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from engine import ConfigError, NonFiniteError, task
from engine.data.transfers import to_host
from policies import DQNPolicy, SimpleQPolicy
from policies.q_learning.simple_q import simple_q_loss
from tests.devices import stand_in
from tests.devices.traffic import crossings_of
from tests.policies.batches import THREE, VECTOR, observations, random_batch
from tests.policies.execution.test_tuned_path import CASES, count, pair


@pytest.fixture
def replays(graph_device, monkeypatch):
    calls, kind = [], torch.get_device_module(graph_device).CUDAGraph
    monkeypatch.setattr(kind, "replay", lambda graph, replay=kind.replay: calls.append(1) or replay(graph))
    return calls


def twin(policy, **how):
    return type(policy)(policy.observation_space, policy.action_space, policy.cfg.model_dump(), seed=0, **how)


def assert_learn_alike(eager, graphed, tolerance, steps=12, before_each=lambda policy, step: None):
    earlier, source = [], twin(eager, device="cpu", compile=False)
    for step in range(steps):
        batch = random_batch(source, seed=step)
        graphed.rng.bit_generator.state = eager.rng.bit_generator.state
        earlier.append([])
        for policy in (eager, graphed):
            count(policy, step)
            policy.advance(100 * step)
            before_each(policy, step)
            earlier[-1].append(policy.learn_on_batch(batch))
    for stats in earlier:  # a later update must not have overwritten an earlier one's priorities
        torch.testing.assert_close(*stats, rtol=50 * tolerance, atol=tolerance)
    torch.testing.assert_close(eager.get_weights(), graphed.get_weights(), rtol=0, atol=tolerance)


@pytest.fixture
def rounding(graph_device, monkeypatch):
    """How far a device may be from the CPU. By default cuDNN convolves with 10 bits of precision."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return 0 if graph_device == stand_in.NAME else 2e-4


@pytest.mark.parametrize("case", CASES)
def test_a_graph_learns_as_the_cpu_does_and_from_each_batch_once(case, graph_device, replays, rounding):
    eager, _ = pair(case)
    assert_learn_alike(eager, twin(eager, device=graph_device, compile=True), rounding)
    assert len(replays) == (6 if case in ("td3", "two-phases") else 9)  # those have a graph for each set of phases


@pytest.mark.parametrize("case", CASES)
def test_a_graph_acts_as_the_cpu_does_and_follows_the_weights(case, graph_device, replays, rounding):
    eager, _ = pair(case)
    graphed, results = twin(eager, device=graph_device, compile=True), []
    for seed in range(6):
        weights = type(eager)(eager.observation_space, eager.action_space, eager.cfg.model_dump(), seed=seed)
        obs = observations(eager.observation_space, 5, seed)
        for policy in (eager, graphed):
            policy.set_weights(weights.get_weights())
            policy.advance(2000 * seed)
            results.append(policy.compute_actions(obs)[::2])
    torch.testing.assert_close(results[::2], results[1::2], rtol=rounding, atol=rounding)
    assert len(replays) == 3


@pytest.mark.parametrize("case", ["ppo", "dqn", "sac", "td3"])
def test_an_update_and_an_action_cross_once_each_way(case, graph_device):
    eager, _ = pair(case)
    policy, batch = twin(eager, device=graph_device, compile=True), random_batch(eager)
    obs = to_host(batch)["obs"]
    for call in (lambda: policy.learn_on_batch(batch), lambda: policy.compute_actions(obs)):
        for _ in range(8):
            call()
        assert ((crossed := crossings_of(call)).uploads, crossed.waits) == (1, 1)


def test_updates_in_turn_wait_once_and_give_what_single_ones_do(device):
    eager, _ = pair("td3")
    single, queued = (twin(eager, device=device, compile=True) for _ in range(2))
    batches = [queued.on_device(random_batch(eager, seed=seed)) for seed in range(11)]
    wanted, got = [single.learn_on_batch(batch) for batch in batches], []
    assert crossings_of(lambda: got.extend(queued.learn_in_turn(batches))).waits == 1
    for stats in wanted:
        del stats["priority"]
    torch.testing.assert_close(got, wanted)
    batches[2]["reward"] = batches[2]["reward"] * np.nan
    with pytest.raises(NonFiniteError, match="at update 14"):
        queued.learn_in_turn(batches)


def scaled_by(factor):
    def loss(policy, batch):
        return simple_q_loss(policy, batch).value * factor(policy, batch)

    return SimpleQPolicy.with_updates(loss_fn=loss, compile=True)


def rebinding(policy, batch):
    policy.running = 0.9 * getattr(policy, "running", 1) + batch.weight.mean()
    return policy.running


UNREPEATABLE = {
    "a Python number": (lambda policy, batch: batch.weight.mean().item(), "turns a tensor into a Python number"),
    "a list": (lambda policy, batch: batch.weight.tolist()[0], "between the host and the device"),
    "a literal": (lambda policy, batch: torch.tensor([2.0], device=policy.device)[0], "from Python values"),
    "a mask": (lambda policy, batch: batch.weight[batch.weight > 0.5].mean(), "depends on values"),
    "a counter": (lambda policy, batch: 1 + policy.updates, "differs between calls"),
    "NumPy's draws": (lambda policy, batch: policy.rng.random(), "draws from `policy.rng`"),
    "a rebound tensor": (rebinding, "changes `policy.running`"),
}


@pytest.mark.parametrize("case", UNREPEATABLE)
def test_what_a_graph_cannot_repeat_runs_eagerly_and_the_line_is_named(case, graph_device, replays, said):
    factor, reason = UNREPEATABLE[case]
    with task.start({"seed": 0}):
        policy = scaled_by(factor)(VECTOR, THREE, seed=0, device=graph_device)
    assert_learn_alike(twin(policy, device=graph_device, compile=False), policy, tolerance=1e-6)
    assert (replays, said(reason), said("(line ")) == ([], [True], [True])
    assert said("of test_graphs.py") == [True] or case == "a list"  # the stand-in's tolist is Python too
    keeps_state = case in ("NumPy's draws", "a rebound tensor")
    with nullcontext() if keeps_state else pytest.raises(ConfigError, match=reason):
        assert_learn_alike(policy, twin(policy, device=graph_device, compile=True), tolerance=np.inf)


def test_an_iterator_is_named(graph_device, replays, said):
    kind = scaled_by(lambda policy, batch: next(vars(policy).setdefault("n", itertools.count())))
    with task.start({"seed": 0}):
        policy = kind(VECTOR, THREE, seed=0, device=graph_device)
    assert_learn_alike(twin(policy, device=graph_device, compile=False), policy, tolerance=1e-6)
    assert (replays, said("the iterator `policy.n`")) == ([], [True])


def test_a_frozen_layer_rests(graph_device, replays):
    with task.start({"seed": 0}):
        policy = scaled_by(lambda policy, batch: 1)(VECTOR, THREE, device=graph_device)
    batch, first, moved = random_batch(twin(policy, device="cpu", compile=False)), next(policy.model.parameters()), []
    for update in range(12):
        before = first.requires_grad_(update < 6).tolist()
        policy.learn_on_batch(batch)
        moved.append(first.tolist() != before)
    assert (moved, len(replays)) == ([True] * 6 + [False] * 6, 6)


@pytest.mark.parametrize(("is_seen", "reason", "right_from"), [(True, "reads `factors`", 20), (False, "differs", 255)])
def test_a_value_that_changes_later_is_found(is_seen, reason, right_from, graph_device, replays, said, monkeypatch):
    """At once if the loss's names lead to it, and else by the next check."""
    factors = [1.0]
    factor = (lambda policy, batch: factors[0]) if is_seen else (lambda policy, batch: float(os.getenv("FACTOR", "1")))
    with task.start({"seed": 0}):
        policy = scaled_by(factor)(VECTOR, THREE, device=graph_device)
    batch, losses = random_batch(twin(policy, device="cpu", compile=False)), []
    for update in range(right_from + 3):
        if update == 20:
            factors[0] = 0.0
            monkeypatch.setenv("FACTOR", "0")
        losses.append(policy.learn_on_batch(batch)["loss"])
    assert (len(replays), losses[right_from:], said(reason)) == (right_from - 3, [0, 0, 0], [True])


def test_a_wait_within_an_operation_is_found_before_any_capture(graph_device, replays, said):
    def masked(policy, batch):
        weight = batch.weight.clone()
        weight[weight > 0.5] = batch.reward[:1]
        return weight.mean()

    with task.start({"seed": 0}):
        policy = scaled_by(masked)(VECTOR, THREE, seed=0, device=graph_device)
    assert_learn_alike(twin(policy, device=graph_device, compile=False), policy, tolerance=1e-6)
    assert (replays, said("waits for the device")) == ([], [True])


def test_dropout_draws_afresh_in_each_replay_as_it_does_eagerly(graph_device, replays):
    weights = []
    for compile in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
        policy = DQNPolicy(VECTOR, THREE, model=model, seed=0, device=graph_device, compile=compile)
        for seed in range(8):
            policy.learn_on_batch(random_batch(DQNPolicy(VECTOR, THREE, seed=0, compile=False), seed=seed))
        weights.append(policy.get_weights())
    torch.testing.assert_close(*weights)
    assert len(replays) == 5


def test_rebound_weights_are_captured_again(graph_device, replays, rounding):
    def rebind(policy, step):
        if step == 5:
            weight = next(policy.model.parameters())
            stand_in.rebind(weight, weight.data / 2)

    eager, _ = pair("simple-q")
    assert_learn_alike(eager, twin(eager, device=graph_device, compile=True), rounding, 10, rebind)
    assert len(replays) == 4
