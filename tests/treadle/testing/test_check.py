"""`treadle check` passes sound parts, and finds each kind of fault."""

import json
import time

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from engine import ConfigError, Role, WiringError, replace_columns, stage, task
from engine.compiler.native.building import missing_compiler
from policies import PGPolicy
from tests.treadle.assembly import parts
from treadle.cli.commands import app
from treadle.testing import check, run_stages

QUICK = ("roles", "compile")
PG = ("pg", "policy.model.hidden_sizes=[4]")


@stage(roles=[Role.LEARNER], reads=["train_data"], writes=["train_data"])
def fading_noise():
    calls = 0

    def add(ctx):
        nonlocal calls
        calls += 1
        ctx.train_data = replace_columns(ctx.train_data, obs=ctx.train_data.obs + 1 / calls)

    return add


class Slow:
    """It would act only long after a short run has ended."""

    def __init__(self):
        self.calls = 0

    def __call__(self, ctx):
        self.calls += 1


@stage(roles=[Role.LEARNER], reads=["train_data"], writes=["train_data"])
def unseeded(ctx):
    ctx.train_data = replace_columns(ctx.train_data, obs=ctx.train_data.obs + np.random.default_rng().random())


class Clock:
    def __call__(self, ctx):
        self.last = time.perf_counter()
        ctx.log("clock", self.last)


class Unsaveable(Slow):
    def state_dict(self):
        return {"thing": object()}

    def load_state_dict(self, state):
        pass


class Forgetful:
    def __init__(self):
        self.seen = 0

    def estimate(self, batch):
        return torch.zeros(len(batch.reward))

    def update(self, batch):
        self.seen += 1


class Projection(torch.nn.Module):
    def __init__(self, observation_space, source: str = "torch"):
        super().__init__()
        self.matrix = torch.randn(4, 3) if source == "torch" else torch.tensor(np.random.randn(4, 3)).float()

    def forward(self, obs):
        return obs @ self.matrix


class Listed(Projection):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.layers = [torch.nn.Linear(3, 3)]


def projecting(source):
    return {"policy.model.encoder": {"type": Projection, "kwargs": {"source": source}}}


def crashes(ctx):
    return {}["key"]


def assumes_one_process(ctx):
    assert task.has_role(Role.LEARNER)


def test_sound_parts_hold(workers):
    stages = {"jitter": {"type": parts.jitter, "before": "trainer"}, "count": parts.Counter, "clock": Clock}
    findings = check("dqn-cartpole", stages=stages, skip=["compile"])
    assert {name: each.holds for name, each in findings.items()} == dict.fromkeys(
        ["wiring", "training", "saving", "resume", "roles"], True
    )
    assert "Without @stage, clock runs in every process" in findings["wiring"].detail


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stages": {"a": {"type": fading_noise, "before": "trainer"}}}, "resume +FAILS .* the weights and a.calls"),
        ({"stages": {"a": Slow}}, "resume +FAILS .* changes a.calls"),
        ({"reward_model": Forgetful}, "resume +FAILS .* changes Forgetful.seen"),
        ({"stages": {"a": {"type": unseeded, "before": "trainer"}}}, "resume +FAILS +Two runs of one seed"),
        ({"stages": {"a": Unsaveable}}, "training +FAILS .*thing"),
        (projecting("numpy"), "saving +FAILS +Projection.matrix is not saved"),
        ({"policy.model.encoder": Listed}, "saving +FAILS +The layers in Listed.layers"),
        ({"stages": {"a": crashes}}, r"training +FAILS +KeyError at line \d+ of .*test_check.py"),
    ],
)
def test_a_fault_is_found_and_named(overrides, message):
    with pytest.raises(AssertionError, match=message):
        check(*PG, skip=QUICK, **overrides)


def test_a_stage_that_fails_in_a_collector_is_found(workers):
    with pytest.raises(AssertionError, match="roles +FAILS"):
        check(*PG, stages={"a": assumes_one_process}, skip=["saving", "resume", "compile"])


def test_an_unregistered_tensor_from_torchs_generator_is_the_same_in_the_loaded_agent():
    assert check(*PG, seed=3, skip=["resume", *QUICK], **projecting("torch"))["saving"].holds


def test_an_edit_that_no_loss_reads_is_pointed_out():
    @stage(roles=[Role.LEARNER], reads=["train_data"], writes=["train_data"])
    def too_late(ctx):
        ctx.train_data = replace_columns(ctx.train_data, reward=2 * ctx.train_data.reward)

    stages = {"late": {"type": too_late, "before": "trainer"}, "jitter": {"type": parts.jitter, "before": "trainer"}}
    detail = check("ppo", stages=stages, skip=["saving", "resume", *QUICK])["training"].detail
    assert "Without late, the weights are the same" in detail


def test_a_mistake_is_raised_as_in_training():
    with pytest.raises(WiringError, match="stages.a"):
        check("ppo", stages={"a": {"type": parts.jitter, "before": "StepCollector"}})
    with pytest.raises(ConfigError, match="skip: 'role' cannot be skipped. Did you mean 'roles'"):
        check("ppo", skip=["role"])


@pytest.mark.skipif(missing_compiler() is not None, reason="needs a C++ compiler")
def test_it_says_whether_the_update_is_compiled():
    only = ["saving", "resume", "roles"]
    assert check("a2c", "policy.model.hidden_sizes=[4]", skip=only)["compile"].holds is True
    own = PGPolicy.with_updates("Own", loss_fn=PGPolicy.hooks.loss_fn, compile=False)
    finding = check(*PG, policy=own, skip=only)["compile"]
    assert (finding.holds, "compile is false" in finding.detail) == (None, True)


def test_the_command_exits_with_1_for_a_fault():
    done = CliRunner().invoke(app, ["check", *PG, f"stages.a={__name__}:crashes", "--json"])
    holds = {name: each["holds"] for name, each in json.loads(done.stdout).items()}
    assert (done.exit_code, holds["wiring"], holds["training"], holds["resume"]) == (1, True, False, None)


def test_stages_run_on_fields_written_by_hand():
    assert run_stages(parts.Counter(step=2), parts.report, iterations=3, env_step=5).metrics == {
        "count": [6],
        "steps": [5],
    }
