"""The public blocks, used as a user would: types, SAC's own file, and CrossQ."""

import ast
import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import engine
import policies
from engine import ConfigError
from policies import (
    ActorAndCritics,
    BuiltPolicy,
    Gaussian,
    LearnedCoefficient,
    OffPolicySettings,
    PGPolicy,
    PPOSettings,
    build_policy,
    critic_phase,
)
from policies.algorithms import BUILT_IN
from tests.policies.batches import THREE, VECTOR, random_batch
from tests.policies.continuous.test_continuous import ARM, LINE, Known, Line, one_row

ROOT = Path(__file__).parents[2]
USERS_FILE = """
from torch import Tensor
from engine import Columns
from policies import BuiltPolicy, DQNPolicy, PPOPolicy, PPOSettings, build_policy

class Mine(PPOSettings):
    class Learn(PPOSettings.Learn):
        penalty: float = 0.1
    learn: Learn = Learn()

def loss(policy: BuiltPolicy[PPOSettings], batch: Columns) -> Tensor:
    print(policy.cfg.learn.clip_range)
    print(policy.cfg.learn.clip_rnage)  # attr-defined
    return -policy.distribution(batch.obs).log_prob(batch.action).mean()

def own_loss(policy: BuiltPolicy[Mine], batch: Columns) -> Tensor:
    return policy.cfg.learn.penalty * loss(policy, batch)

def bare(policy: BuiltPolicy, batch: Columns) -> Tensor:
    return policy.cfg.anything * loss(policy, batch)

PPOPolicy.with_updates("A", loss_fn=loss)
PPOPolicy.with_updates("B", loss_fn=bare, defaults={"anything": 1})
PPOPolicy.with_updates("C", after_init=lambda policy: policy.cfg.gae_lamda)  # attr-defined
PPOPolicy.with_updates("D", settings=Mine, loss_fn=own_loss, after_init=lambda policy: policy.cfg.learn.penalty)
PPOPolicy.with_updates("E", loss_fn=own_loss)  # arg-type
DQNPolicy.with_updates("F", loss_fn=loss)  # arg-type
build_policy("G", loss_fn=bare)
build_policy("H", settings=Mine, loss_fn=bare, after_init=lambda policy: policy.cfg.learn.penality)  # attr-defined
"""


@pytest.mark.learning  # `make lint` runs it, with the cache that it has just filled
def test_mypy_finds_a_misspelt_setting_and_a_hook_for_other_settings(tmp_path):
    (path := tmp_path / "mine.py").write_text(USERS_FILE)
    options = ["--cache-dir", ROOT / ".mypy_cache"]
    done = subprocess.run([sys.executable, "-m", "mypy", *options, path], cwd=ROOT, capture_output=True, text=True)
    errors = [line for line in done.stdout.splitlines() if ": error:" in line]
    found = [(int(line.rpartition("mine.py:")[2].partition(":")[0]), line.rpartition("[")[2][:-1]) for line in errors]
    lines = enumerate(USERS_FILE.splitlines(), start=1)
    assert found == [(number, line.partition("# ")[2]) for number, line in lines if "# " in line], done.stdout


def test_a_policy_with_its_settings_is_an_annotation_at_run_time():
    assert BuiltPolicy[PPOSettings].__origin__ is BuiltPolicy


@pytest.mark.parametrize(
    "name", ["sac", "tqc", "crossq", "droq", "simba", "td7", "gsde", "td3_bc", "iql", "pqn", "value_decomposition"]
)
def test_it_is_written_with_public_names(name):
    (path,) = ROOT.glob(f"policies/*/{name}.py")
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    imported = [(each.name, "") for node in nodes if isinstance(node, ast.Import) for each in node.names]
    imported += [(node.module, each.name) for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names]
    ours = {each for each in imported if each[0].partition(".")[0] in ("engine", "policies", "middleware", "treadle")}
    assert ("policies", "BuiltPolicy") in ours
    assert ours <= {(package.__name__, name) for package in (engine, policies) for name in package.__all__}
    assert [node.attr for node in nodes if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr)] == []


def test_the_settings_are_public_and_need_no_torch():
    names = {settings.__name__ for _, settings in BUILT_IN.values()} | {"OffPolicySettings", "OptimizerSettings"}
    code = f"import sys; from policies import {', '.join(names)}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_each_group_has_a_class_to_subclass():
    bases = [getattr(policies, name) for name in policies.__all__ if name.endswith("Settings")]
    for settings in bases:
        for group in settings.model_fields.keys() & {"model", "learn", "collect", "explore"}:
            nested, default = getattr(settings, group.title()), settings.model_fields[group].default
            assert issubclass(nested, type(default)), (settings, group)
            assert nested().model_dump() == default.model_dump(), (settings, group)


def test_a_gaussians_sample_with_its_density():
    action, log_prob = Gaussian(torch.tensor([[0.5, math.log(2)]]), LINE).sample_with_log_prob(torch.tensor([[0.25]]))
    assert (action.item(), log_prob.item()) == pytest.approx((1, -(0.25**2) / 2 - math.log(2 * math.sqrt(2 * math.pi))))


def test_a_learned_coefficient_is_its_setting_times_the_tuned_factor():
    weight = LearnedCoefficient("entropy_weight")

    def phases(policy):
        return [weight.phase(policy, lambda policy, batch: 2 * weight.log_scale(policy))]

    cfg = {"learn": {"entropy_weight": 3, "learning_rate": 0.5, "optimizer": {"type": "sgd"}}}
    policy = PGPolicy.with_updates(before_loss_init=weight.add_to, optimizer_fn=phases)(VECTOR, THREE, cfg)
    assert weight.value(policy) == 3
    policy.learn_on_batch(random_batch(policy))
    assert weight.value(policy).item() == pytest.approx(3 / math.e)
    assert policy.get_weights()["entropy_weight_log_scale"] == -1
    with pytest.raises(ConfigError, match="Call add_to in before_loss_init"):
        PGPolicy.with_updates(optimizer_fn=phases)(VECTOR, THREE)
    with pytest.raises(ConfigError, match="no number policy.learn.heat"):
        PGPolicy.with_updates(before_loss_init=LearnedCoefficient("heat").add_to)(VECTOR, THREE)


def test_a_target_network_needs_its_settings():
    with pytest.raises(ConfigError, match="target_tau"):
        PGPolicy.with_updates(after_init=lambda policy: policy.add_target())(VECTOR, THREE)


def test_actor_and_critics_work_with_the_plain_settings():
    plain = build_policy(
        "Plain",
        settings=OffPolicySettings,
        make_model=lambda policy: ActorAndCritics(VECTOR, THREE, policy.cfg.model, outputs=3, critics=4),
        optimizer_fn=lambda policy: critic_phase(policy, lambda policy, batch: None),
    )
    assert len(plain(VECTOR, THREE).optimizers["critic"].parameters) == 4 * 3 * 2


@pytest.fixture(scope="module")
def crossq():
    return runpy.run_path(str(ROOT / "examples" / "crossq.py"))["CrossQ"]


def test_crossq_bootstraps_from_its_own_critics_in_one_joint_batch(crossq):
    model = Known([math.atanh(0.5), 0], Line(3, 0), Line(2, 2))
    model.actor = nn.Identity()
    policy = crossq(VECTOR, LINE, {"learn": {"temperature": 0.5}}, model=model)
    gradients, stats = policy.compute_gradients(one_row([-0.5], normal=[0], next_normal=[0]))
    assert [each.tolist() for each in model.critics[1].seen] == [[[-0.5], [pytest.approx(0.5)]]]
    # Both critics value the next action at 3, and -log π of it is ln √(2π) + ln(1 - 0.5²).
    target = 1 + 0.5 * (3 + 0.5 * (0.5 * math.log(2 * math.pi) + math.log(0.75)))
    assert stats["critic/loss"] == pytest.approx(((3 - target) ** 2 + (1 - target) ** 2) / 2)
    expected = [3 - target, -0.5 * (3 - target), 1 - target, -0.5 * (1 - target)]  # none through the target
    assert [each.item() for each in gradients["critic"]] == pytest.approx(expected)
    assert not policy.targets


def test_crossq_delays_its_actor_and_keeps_its_defaults_beside_an_override(crossq):
    policy = crossq(VECTOR, ARM, {"model": {"hidden_sizes": [8]}, "learn": {"optimizer": {"eps": 1e-5}}})
    learn = policy.cfg.learn
    assert crossq.with_updates(defaults={"learn": {"batch_size": 8}}).settings().learn.optimizer.betas == (0.5, 0.999)
    assert (policy.cfg.model.norm, learn.learning_rate, learn.optimizer.betas) == ("batch", 1e-3, (0.5, 0.999))
    updates = [policy.learn_on_batch(random_batch(policy)) for _ in range(3)]
    assert ["actor/loss" in stats for stats in updates] == [False, False, True]
    assert policy.model.critics[0].body.activations[0].norm.num_batches_tracked == 3
    assert policy.model.actor.body.activations[0].norm.num_batches_tracked == 1
