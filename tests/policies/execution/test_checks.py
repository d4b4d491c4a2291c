"""Compiled code never differs from eager torch in silence."""

import gc
import io
import itertools
import os
import random
from collections import UserDict, deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import nn

from engine import ConfigError, task
from engine.compiler import compilers
from engine.compiler.native import operations
from engine.compiler.native.building import missing_compiler
from engine.compiler.native.program import Program
from engine.data.columns import Columns
from policies import DQNPolicy, build_policy
from tests.policies.batches import THREE, VECTOR, observations, random_batch

pytestmark = pytest.mark.skipif(missing_compiler() is not None, reason="needs a C++ compiler")

SPACES = spaces.Box(-9, 9, (4,)), spaces.Discrete(4)
SCALE, COLLECTIONS = 1.0, []


def batch_of(seed):
    rng = np.random.default_rng(seed)
    numbers = {"obs": rng.standard_normal((16, 4), np.float32), "reward": rng.standard_normal(16, np.float32)}
    return {**numbers, "action": rng.integers(4, size=16)}


def trained(make_hooks, mode, updates=6, between=lambda policy, update: None):
    """The policy and each update's stats. Each run gets hooks of its own, so that they share no state."""
    hooks = {"make_model": lambda policy: nn.Linear(4, 4), **make_hooks()}
    with task.start({"seed": 0, "run": {"compile": mode, "env_steps": 10**7}}):
        kind = build_policy("Mine", compile=True, **hooks)
        policy, stats = kind(*SPACES, {"learn": {"learning_rate": 0.01, "batch_size": 16, "adam_epsilon": 1e-4}}), []
        for update in range(updates):
            between(policy, update)
            stats.append(policy.learn_on_batch(batch_of(update)))
    return policy, stats


def assert_same_as_eager(make_hooks, **how):
    (eager, wanted), (policy, got) = (trained(make_hooks, mode, **how) for mode in (False, "auto"))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(policy.get_weights(), eager.get_weights(), rtol=1e-4, atol=1e-5)
    return policy


def scaled(factor):
    return {"loss_fn": lambda policy, batch: (policy.model(batch.obs) - 1).square().mean() * factor(policy, batch)}


def counting_in_a_closure():
    calls = 0

    def factor(policy, batch):
        nonlocal calls
        calls += 1  # here
        return calls

    return scaled(factor)


def keeping_a_history():
    history = deque(maxlen=3)

    def factor(policy, batch):
        history.append(batch.reward.mean())  # here
        return sum(history)

    return scaled(factor)


def counting_in_a_helper():
    class Annealer:
        steps = 0

        def next(self):
            self.steps += 1  # here
            return 1 / self.steps

    annealer = Annealer()
    return scaled(lambda policy, batch: annealer.next())


def counting_in_an_array():
    counts = {"calls": np.zeros(1)}

    def factor(policy, batch):
        counts["calls"][0] += 1  # here
        return float(counts["calls"][0])

    return scaled(factor)


def making_and_rebinding():
    def factor(policy, batch):
        policy.running = 0.9 * getattr(policy, "running", 1) + batch.reward.mean()  # here
        return policy.running

    return scaled(factor)


def rebinding_a_buffer():
    class Centred(nn.Linear):
        def forward(self, obs):
            self.mean = 0.9 * self.mean + 0.1 * obs.square().mean()  # here
            return super().forward(obs - self.mean)

    def make_model(policy):
        (model := Centred(4, 4)).register_buffer("mean", torch.zeros(()))
        return model

    return {**scaled(lambda policy, batch: 1), "make_model": make_model}


def rebinding_data():
    def step(policy, optimizer, gradients):
        optimizer.step(gradients)
        policy.model.weight.data = policy.model.weight.data.clamp(-0.3, 0.3)  # here

    return {**scaled(lambda policy, batch: 1), "apply_gradients_fn": step}


def in_the_backward_pass(change):
    class Changed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: change(gradient))

    return {"loss_fn": lambda policy, batch: Changed.apply(policy.model(batch.obs)).square().mean()}


def counting_in_a_gradients_hook():
    calls = []

    def damp(gradient):
        calls.append(1)  # here
        return gradient / len(calls)

    def hook(policy):
        policy.model.weight.register_hook(damp)

    return {**scaled(lambda policy, batch: 1), "before_loss_init": hook}


def with_its_own_generator():
    generator = torch.Generator().manual_seed(0)
    return scaled(lambda policy, batch: torch.rand((), generator=generator))  # here


def catching_the_refusal():
    def factor(policy, batch):
        try:
            return max(1.0, float(batch.reward.max()) - 9)  # here
        except Exception:
            return 1.0

    return scaled(factor)


UNREPEATABLE = {
    counting_in_a_closure: "changes `calls`",
    keeping_a_history: "changes `history`",
    counting_in_a_helper: "changes `annealer.steps`",
    counting_in_an_array: "changes `counts['calls']`",
    making_and_rebinding: "changes `policy.running`",
    rebinding_a_buffer: "changes `policy.model.mean`",
    rebinding_data: "assigns to a tensor's `.data`",
    counting_in_a_gradients_hook: "changes `calls`",
    catching_the_refusal: "into a Python number",
    with_its_own_generator: "a torch.Generator of its own",
    lambda: scaled(lambda policy, batch: policy.rng.random()): "draws from `policy.rng`",  # here
    lambda: scaled(lambda policy, batch: np.random.rand()): "draws from `np.random`",  # here
    lambda: scaled(lambda policy, batch: random.random()): "draws from `random`",  # here
    lambda: scaled(lambda policy, batch: torch.tensor([batch.reward[0]]).sum()): "a list of tensors",  # here
    lambda: scaled(lambda policy, batch: batch.reward.max().item()): "into a Python number",  # here
    lambda: scaled(lambda policy, batch: float(np.std(batch.reward.numpy()))): "out of torch",  # here
    lambda: in_the_backward_pass(lambda gradient: torch.from_numpy(gradient.numpy() * 2)): "out of torch",  # here
}


@pytest.mark.parametrize(("make_hooks", "reason"), UNREPEATABLE.items(), ids=range(len(UNREPEATABLE)))
def test_what_a_record_cannot_hold_runs_eagerly_as_if_it_had_never_been_tried(make_hooks, reason, said, caplog):
    assert not assert_same_as_eager(make_hooks).compile_plan.compiles
    assert said(reason) == [True]
    number = int(caplog.text.partition("(line ")[2].partition(" of test_checks.py)")[0])
    with open(__file__, encoding="utf-8") as source:  # noqa: PTH123
        assert source.readlines()[number - 1].endswith("# here\n")
    if reason.startswith(("changes", "draws", "a torch.Generator")):  # such code may have been right when compiled
        assert not trained(make_hooks, True)[0].compile_plan.compiles
    else:
        with pytest.raises(ConfigError, match="Cannot compile Mine"):
            trained(make_hooks, True)


def halve_the_global(policy, update):
    globals()["SCALE"] = 0.5 if update >= 4 else 1.0


def set_the_attribute(policy, update):
    policy.weights = {"loss": 0.5 if update >= 4 else 1.0} if update in (0, 4) else policy.weights


@pytest.mark.parametrize(
    ("factor", "between", "name"),
    [
        (lambda policy, batch: 1 if policy.updates < 4 else 10, lambda policy, update: None, "policy.updates"),
        (lambda policy, batch: 1 + policy.env_step, lambda policy, update: policy.advance(update // 4), "env_step"),
        (lambda policy, batch: SCALE, halve_the_global, "SCALE"),
        (lambda policy, batch: policy.weights["loss"], set_the_attribute, "policy.weights"),
    ],
)
def test_a_value_that_changes_between_updates_is_never_stale(factor, between, name, said):
    assert not assert_same_as_eager(lambda: scaled(factor), between=between).compile_plan.compiles
    assert said(f"{name}`, which has changed") == [True]


class Base:
    beta = 1.0


class Derived(Base):
    pass


WEIGHTS, BOXED = {"main": 1.0, "aux": 1.0}, UserDict(aux=1.0)


@pytest.mark.parametrize(
    "factor",
    [
        lambda policy, batch: sum(WEIGHTS.values()) / WEIGHTS["main"],
        lambda policy, batch: BOXED["aux"],
        lambda policy, batch: Derived.beta,
    ],
)
def test_state_is_followed_through_whole_dicts_and_base_classes(factor, said):
    def between(policy, update):
        Base.beta = WEIGHTS["aux"] = BOXED["aux"] = 0.5 if update >= 4 else 1.0

    assert_same_as_eager(lambda: scaled(factor), between=between)
    assert said("which has changed") == [True]


def with_a_cache():
    def factor(policy, batch):
        if not hasattr(policy, "ramp"):
            policy.ramp = torch.linspace(0, 1, 16)
        return (policy.ramp * batch.reward).sum()

    return scaled(factor)


def with_an_average_that_is_made_late():
    def factor(policy, batch):
        if not getattr(policy, "ready", False):
            policy.average, policy.ready = torch.zeros(()), True
        return policy.average.lerp_(batch.reward.abs().mean(), 0.1).clone()

    return scaled(factor)


def with_its_own_lists():
    def add(terms, term):
        terms.append(term)

    def factor(policy, batch):
        add(terms := [], batch.reward.mean())
        return sum(terms) + policy.coefs.learning_rate + policy.cfg.discount_factor

    return scaled(factor)


def beside_a_counter():
    shared = {"scale": 2.0, "passes": 0}
    count = {"noise_fn": lambda policy, rows: shared.update(passes=shared["passes"] + 1)}
    return {**scaled(lambda policy, batch: shared["scale"]), **count}


def beside_iterators():
    notes, rest = io.StringIO(), iter([])
    return scaled(lambda policy, batch: 1 if batch else print(rest, file=notes))


def making_garbage():
    def factor(policy, batch):
        garbage = [[] for _ in range(5000)]
        garbage.append(garbage)  # so that it stays, and a collection is due whatever ran before
        return len(garbage) / 5001

    return scaled(factor)


def test_what_the_garbage_collector_calls_is_not_taken_for_the_loss():
    gc.callbacks.append(lambda phase, info: COLLECTIONS.append(phase))
    try:
        assert trained(making_garbage, True)[0].compile_plan.compiles
    finally:
        gc.callbacks.pop()
    assert COLLECTIONS


def on_outputs(loss):
    return lambda: {"loss_fn": lambda policy, batch: loss(policy.model(batch.obs), batch, policy.coefs.learning_rate)}


def complex_product(x, batch, _):
    turned = torch.view_as_complex(x.view(-1, 2, 2)) * torch.polar(torch.ones(2), torch.tensor([1.0, 2.0]))
    return (torch.view_as_real(turned) - 1).square().mean() + turned.conj().imag.mean()


def distributions(x, batch, _):
    normal = torch.distributions.Normal(x[:, 0], x[:, 1].exp())
    return -(normal.log_prob(batch.reward) + torch.distributions.Categorical(logits=x).log_prob(batch.action)).mean()


def common_calls(x, batch, small):
    chosen = (x * F.one_hot(batch.action, 4)).sum(1)
    losses = F.huber_loss(chosen, batch.reward, delta=small * 50), x.clamp(0, small * 30).mean()
    return sum(losses) + F.gaussian_nll_loss(chosen, batch.reward, x[:, 0].exp())


def at_the_limits(x, batch, _):
    pixels = torch.full((64, 4, 84, 84), 0.6) + 1e-3 * x[0, 0]
    return 10 * pixels.square().mean() + torch.log(1 - torch.tanh(20 + x).square() + 1e-6).mean() + x.mean()


def after_an_unused_draw(x, batch, _):
    torch.rand(3)
    return F.dropout(x).square().mean()


LOSSES = [complex_product, distributions, common_calls, at_the_limits, after_an_unused_draw]
WITH_STATE = [with_a_cache, with_an_average_that_is_made_late, with_its_own_lists, beside_a_counter, beside_iterators]


@pytest.mark.parametrize("make_hooks", [*WITH_STATE, *map(on_outputs, LOSSES)])
def test_what_a_record_can_hold_stays_compiled(make_hooks, said):
    assert assert_same_as_eager(make_hooks).compile_plan.compiles
    assert said("") == []


@pytest.mark.parametrize(
    "invalid", [lambda c: torch.distributions.Normal(0, c.x).entropy(), lambda c: F.one_hot(c.x.long(), 2)]
)
def test_torchs_own_checks_of_arguments_still_hold(invalid):
    program = Program(lambda columns: {"out": invalid(columns)}, Columns(x=torch.ones(2)))
    program(Columns(x=np.ones(2, np.float32)))
    with pytest.raises((RuntimeError, IndexError), match="run.compile=false"):
        program(Columns(x=np.float32([1, -1])))


@pytest.mark.parametrize(
    ("operation", "wrong", "what"),
    [("tanh", "sigmoid({0})", "`loss`"), ("tanh_backward", "{0}", "`grad_norm`"), ("sub", "{0} + {1}", "a weight")],
)
def test_a_wrong_kernel_is_caught_in_its_first_update_and_eagers_result_is_kept(
    operation, wrong, what, monkeypatch, said
):
    monkeypatch.setitem(operations._POINTWISE, operation, wrong)
    make_hooks = on_outputs(lambda x, batch, _: (3 * x).tanh().square().mean())
    (eager, wanted), (policy, got) = (trained(make_hooks, mode) for mode in (False, "auto"))
    assert got == wanted
    torch.testing.assert_close(
        policy.state_dict()["updater"]["optimizers"], eager.state_dict()["updater"]["optimizers"]
    )
    assert said("in call 1, ") == said(f"{what} was ") == [True]
    with pytest.raises(ConfigError, match="where eager torch gave"):
        trained(make_hooks, True)


def test_a_change_that_no_name_leads_to_is_caught_by_a_later_check(monkeypatch, said):
    def between(policy, update):
        monkeypatch.setenv("FACTOR", "1" if update < 10 else "0")

    _, stats = trained(lambda: scaled(lambda policy, batch: float(os.getenv("FACTOR"))), "auto", 258, between)
    assert ([each["loss"] for each in stats[255:]], said("in call 256, `loss`")) == ([0, 0, 0], [True])


def test_an_iterator_is_named(said):
    numbers = itertools.count(1)
    assert not trained(lambda: scaled(lambda policy, batch: next(numbers) // 99), "auto")[0].compile_plan.compiles
    assert said("the iterator `numbers`") == [True]


def test_when_the_checks_fall_changes_nothing(monkeypatch):
    make_hooks, runs = on_outputs(after_an_unused_draw), []
    for first_checks in (1, 6):
        monkeypatch.setattr(compilers, "FIRST_CHECKS", first_checks)
        policy, stats = trained(make_hooks, True)
        runs.append((stats, {name: each.tolist() for name, each in policy.get_weights().items()}))
    assert runs[0] == runs[1]
    assert [compilers.next_check(calls) for calls in (5, 6, 256, 1024)] == [6, 256, 1024, 4096]


def test_a_tie_that_rounding_tips_is_no_mismatch():
    """The two sums are equal in exact arithmetic."""

    def choose(columns):
        return {"choice": torch.stack([columns.x.sum(1), columns.x.flip(1).cumsum(1)[:, -1]], 1).argmax(1)}

    columns = Columns(x=torch.randn(50, 40, generator=torch.Generator().manual_seed(0)))
    checked = compilers.native_program(choose, columns, guard=None)
    assert checked(Columns(x=columns.x.numpy())).choice.tolist() != choose(columns)["choice"].tolist()


def test_acting_is_checked_too(monkeypatch, said):
    monkeypatch.setitem(operations._POINTWISE, "relu", "-{0}")
    obs, cfg = observations(VECTOR, 40), {"model": {"activation": "relu"}}
    with task.start({"seed": 0}):
        policies = [DQNPolicy(VECTOR, THREE, cfg, seed=0, compile=mode) for mode in (False, None, True)]
    eager, got = (policy.compute_actions(obs, explore=False)[0].tolist() for policy in policies[:2])
    assert (got, policies[1].compile_plan.compiles_acting, said("`action` was")) == (eager, False, [True])
    with pytest.raises(ConfigError, match="compiled acting"):
        policies[2].compute_actions(obs, explore=False)


def test_a_resumed_policy_stays_eager_if_the_saved_one_had_gone_back_to_that():
    class Annealed(DQNPolicy):
        def distribution(self, obs, outputs=None):
            outputs = self.model(obs) if outputs is None else outputs
            return super().distribution(obs, outputs * (1 + self.updates))

    with task.start({"seed": 0}):
        saved, resumed = (Annealed(VECTOR, THREE, {"learn": {"batch_size": 32}}) for _ in range(2))
    for seed in range(3):
        saved.learn_on_batch(random_batch(saved, seed=seed))
    assert (resumed.compile_plan.compiles, resumed.compile_plan.compiles_acting) == (True, True)
    resumed.load_state_dict(saved.state_dict())
    assert (resumed.compile_plan.compiles, resumed.compile_plan.compiles_acting) == (False, False)
