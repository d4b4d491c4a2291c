"""A tensor environment's steps in an evaluation, compiled, and held against eager torch."""

import pytest
import torch

from engine import ConfigError, NonFiniteError, make_envs, task
from engine.compiler.checked_program import CheckedProgram
from engine.compiler.native import building, operations
from engine.config.schema import EvalSettings
from middleware.collect.evaluator import evaluate
from policies import PPOPolicy
from tests.engine.envs.test_tensor_envs import changed
from tests.helpers import config
from tests.middleware.collect.test_native_steps import COMPILED, Draws

pytestmark = pytest.mark.skipif(building.missing_compiler() is not None, reason="needs a C++ compiler")


class Paid(Draws):
    """A step costs its last uniform draw, times `pay`."""

    max_episode_steps, pay = 100, 1.0

    def step(self, state, action):
        return self.reset(len(state)), -state[:, 0] * self.pay, state[:, 0] > 1

    def set_pay(self, pay):
        self.pay = pay


def returns(env, *settings, pays=(1.0,)):
    """Of one evaluation for each of `pays`: two episodes in each of two copies."""
    cfg, found = config("ppo", *COMPILED, "env.num_envs=2", *settings), []
    with task.start(cfg, out=None):
        envs = make_envs(cfg, env=env)
        policy = PPOPolicy(envs.observation_space, envs.action_space, cfg.policy)
        for pay in pays:
            envs.call("set_pay", pay)
            found.append(evaluate(policy, envs, EvalSettings(episodes=4))["return"])
    return found


def test_compiled_steps_draw_as_eager_ones_do_and_follow_a_change_between_evaluations(monkeypatch, caplog):
    compiled, call = [], CheckedProgram.__call__
    monkeypatch.setattr(
        CheckedProgram, "__call__", lambda self, given: compiled.append("actions" in given) or call(self, given)
    )
    eager = returns(Paid, "run.compile=false", pays=(1.0, 3.0))
    assert (eager, compiled) == (pytest.approx([-50, -150], rel=0.1), [])
    assert returns(Paid, pays=(1.0, 3.0)) == pytest.approx(eager, rel=1e-6)
    assert (sum(compiled), caplog.messages) == (2 * 150, [])


def test_what_cannot_be_repeated_stays_eager_and_is_named_once(caplog):
    def step(self, state, action):
        self.steps += 1
        return state, torch.full((2,), self.steps), state[:, 0] > 9

    assert returns(changed(Paid, steps=0, step=step), pays=(1.0, 1.0)) == [200 * 201 / 4, 200 * 601 / 4]
    assert caplog.text.count("runs its evaluation eagerly: it changes `Mine.steps`") == 1


def test_a_late_reward_that_is_built_through_python_is_counted(caplog):
    def step(self, state, action):
        return state + 1, torch.FloatTensor([row[0] >= 80 for row in state]), state[:, 0] < 0

    assert returns(changed(Paid, step=step)) == [20]
    (message,) = caplog.messages
    assert "runs its evaluation eagerly" in message
    assert "it turns a tensor into a Python number" in message


def test_a_wrong_kernel_is_caught(monkeypatch):
    monkeypatch.setitem(operations._POINTWISE, "neg", "{0}")
    with pytest.raises(ConfigError, match=r"compiled evaluation is not the eager one.*`outcome.reward`"):
        returns(Paid)


def test_a_nan_in_a_compiled_step_is_refused_by_name():
    def step(self, state, action):
        return state + 1, (70.5 - state[:, 0].floor()).sqrt(), state[:, 0] < 0

    with pytest.raises(NonFiniteError, match=r"\(Mine\) gave a reward of nan at step 72"):
        returns(changed(Paid, step=step))
