"""Tensor environments and their policies as one compiled loop, held against eager torch."""

import logging

import numpy as np
import pytest
import torch
from gymnasium import spaces

from engine import ConfigError, NonFiniteError, TensorEnv, make_envs, task
from engine.compiler.native import building, operations
from engine.compiler.native.repeating import Loop
from engine.data.transfers import to_host
from engine.envs.tensor.sources import BUNDLED
from middleware import StepCollector
from policies import PPOPolicy
from tests.engine.envs.test_tensor_envs import by_copy, changed, collected, nan_at_two
from tests.helpers import config
from tests.resume.stopping import assert_stops_change_nothing, small
from tests.tensor_envs import COUNTED, COUNTED_EPISODES, Counting, Mixed, Reach

pytestmark = pytest.mark.skipif(building.missing_compiler() is not None, reason="needs a C++ compiler")
COMPILED = ("env.type=tensor", "run.compile=true", "policy.model.hidden_sizes=[4]")


@pytest.fixture
def loops(monkeypatch):
    """For each fragment that a compiled loop made, the operations that it left to torch."""
    calls, call = [], Loop.__call__
    monkeypatch.setattr(Loop, "__call__", lambda self, *args: calls.append(self.left_to_torch) or call(self, *args))
    return calls


class Draws(TensorEnv):
    """It shows a fresh draw of each kind at every step."""

    observation_space, action_space = spaces.Box(-9, 9, (5,)), spaces.Discrete(2)

    def reset(self, n):
        coin, die = torch.bernoulli(torch.full((n,), 0.25)), torch.multinomial(torch.tensor([[1.0, 0, 3]] * n), 1)
        return torch.stack(
            [torch.rand(n), torch.normal(coin * 0 + 2, 0.5), torch.randint(1, 4, (n,)), coin, die[:, 0]], 1
        )

    def step(self, state, action):
        return self.reset(len(state)), state[:, 0], state[:, 0] > 1


class Maze(TensorEnv):
    """It looks its moves up in a table, and marks the cells that it has seen."""

    observation_space, action_space = spaces.Box(0, 1, (3, 3)), spaces.Discrete(4)
    max_episode_steps = 6
    moves = torch.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]])

    def reset(self, n):
        return {"at": torch.randint(3, (n, 2)), "seen": torch.zeros(n, 3, 3)}

    def step(self, state, action):
        at, seen = (state["at"] + self.moves[action]) % 3, state["seen"]
        cell = torch.arange(len(at)), at[:, 0], at[:, 1]
        reward = 1 - seen[cell]
        seen[cell] = 1
        return {"at": at, "seen": seen}, reward, seen.flatten(1).all(1)

    def observe(self, state):
        return state["seen"]


def test_time_limits_resets_and_last_observations(loops):
    (fragment,), ctx = collected(Counting, *COMPILED)
    assert by_copy(fragment) == COUNTED
    assert (ctx.metrics, ctx.env_step, ctx.env_episode, loops) == (COUNTED_EPISODES, 15, 4, [[]])


def test_fragments_follow_on_and_keep_their_columns(loops):
    fragments, _ = collected(Counting, *COMPILED, steps=4, iterations=5)
    assert [count for each in fragments for count in by_copy(each)["obs"][2]] == [step % 3 for step in range(20)]
    assert len(loops) == 5


def test_frames_memory_and_nested_spaces_are_as_in_torch(loops):
    settings = ("env.frame_stack=2", "policy.model.memory=gru", "policy.model.memory_size=4")
    (eager,), (compiled,) = (collected(Counting, *COMPILED, *settings, f"run.compile={on}")[0] for on in (False, True))
    eager, compiled = to_host(eager), to_host(compiled)
    assert eager.keys() == compiled.keys()
    for name in eager.keys() - {"action"}:  # which the environment ignores
        torch.testing.assert_close(compiled[name], eager[name])
    assert collected(Mixed, *COMPILED, steps=30)[0][0].reward.all()
    assert loops == [[], []]


@pytest.mark.parametrize(
    "name", [name if name == "Pendulum-v1" else pytest.param(name, marks=pytest.mark.learning) for name in BUNDLED]
)
def test_a_bundled_environment_runs_no_python_for_a_step(name, loops, caplog):
    collected(BUNDLED[name], *COMPILED, iterations=3)  # each of which is checked
    assert (loops, caplog.messages) == ([[]] * 3, [])


def test_a_users_tables_and_marks_run_no_python_for_a_step(loops):
    fragment = to_host(collected(Maze, *COMPILED, steps=20)[0][0])
    assert (fragment.reward == (fragment.next_obs - fragment.obs).sum((2, 3))).all()
    assert (set(fragment.reward.flat), loops) == ({0, 1}, [[]])


def test_each_step_and_fragment_gets_draws_of_its_own(loops):
    fragments, _ = collected(Draws, *COMPILED, steps=20, iterations=100)
    seen = np.concatenate([to_host(each).next_obs for each in fragments]).reshape(-1, 5)
    assert len(set(seen[:, 0])) > 5990
    np.testing.assert_allclose(seen.mean(0), [0.5, 2, 2, 0.25, 1.5], atol=0.05)
    np.testing.assert_allclose(seen.std(0), np.sqrt([1 / 12, 0.25, 2 / 3, 3 / 16, 0.75]), atol=0.03)
    assert abs(np.corrcoef(seen.T) - np.eye(5)).max() < 0.06
    assert loops == [[]] * 100


def test_an_operation_with_no_kernel_runs_in_torch_and_is_named(loops, caplog):
    def step(self, state, action):
        state, reward, terminated = Counting.step(self, state, action)
        return state, torch.stack([reward, reward + torch.randperm(3)]).sort(0).values[0], terminated

    assert by_copy(collected(changed(Counting, step=step), *COMPILED)[0][0]) == COUNTED
    assert (len(loops), "aten.randperm.default, aten.sort.default in each step of Mine" in caplog.text) == (1, True)


def test_what_a_loop_cannot_repeat_runs_eagerly_and_its_line_is_named(loops, caplog):
    def step(self, state, action):
        self.steps += 1
        return state, torch.full((3,), self.steps), state[:, 0] > 9

    fragments, _ = collected(changed(Reach, steps=0, step=step), *COMPILED, iterations=3)
    assert [reward for each in fragments for reward in each.reward[:, 0].tolist()] == list(range(1, 16))
    assert (loops, "runs its rollout eagerly: it changes `Mine.steps`" in caplog.text) == ([], True)


def test_a_wrong_kernel_is_caught_before_a_step_is_taken(monkeypatch, loops):
    monkeypatch.setitem(operations._POINTWISE, "neg", "{0}")
    with pytest.raises(ConfigError, match=r"compiled rollout is not the eager one.*`row.reward`"):
        collected(Reach, *COMPILED)
    assert loops == []


def test_a_method_that_changes_a_number_takes_effect(loops, monkeypatch, caplog):
    monkeypatch.setattr("middleware.collect.native_steps._MANY_COMPILATIONS", 2)

    def step(self, state, action):
        return state, torch.full((1,), self.pay), state[:, 0] > 9

    cfg, paid = config("ppo", *COMPILED, "env.num_envs=1", "policy.collect.steps_per_env=2"), []
    with task.start(cfg, out=None):
        envs = make_envs(cfg, env=changed(Reach, pay=1.0, step=step, set_pay=lambda env, pay: setattr(env, "pay", pay)))
        task.use(StepCollector(cfg, PPOPolicy(envs.observation_space, envs.action_space, cfg.policy), envs))
        task.use(lambda ctx: paid.append(ctx.trajectories.reward[1, 0].item()) or envs.call("set_pay", 2.0))
        task.run(max_step=3)
    assert (paid, len(loops)) == ([1, 2, 2], 3)
    assert caplog.text.count("compiles its rollout again") == 1


@pytest.mark.parametrize(("name", "value"), [("max_episode_steps", 3), ("gravity", 0.0)])
def test_a_number_that_only_treadles_code_reads_takes_effect(name, value, loops):
    cfg, seen = config("ppo", *COMPILED, "env.id=Pendulum-v1", "env.num_envs=1", "policy.collect.steps_per_env=6"), []
    with task.start(cfg, out=None):
        envs = make_envs(cfg)
        task.use(StepCollector(cfg, PPOPolicy(envs.observation_space, envs.action_space, cfg.policy), envs))
        task.use(lambda ctx: seen.append(to_host(ctx.trajectories)) or envs.call("__setattr__", name, value))
        task.run(max_step=2)

    def has_effect(rows):
        if name == "max_episode_steps":
            return rows.truncated[:, 0].tolist() == [True, False, False] * 2
        return np.allclose(rows.next_obs[..., 2] - rows.obs[..., 2], 0.15 * rows.action[..., 0].clip(-2, 2), atol=1e-5)

    assert ([*map(has_effect, seen)], len(loops)) == ([False, True], 2)


def test_faults_are_refused_by_name_with_nothing_said_of_compiling(caplog):
    with pytest.raises(NonFiniteError, match=r"environment 0 \(Mine\) gave nan in observation\[0\] at step 2"):
        collected(changed(Counting, observe=nan_at_two), *COMPILED)
    with pytest.raises(ConfigError, match=r"Mine's reward .* \[3\], but .* \[3, 1\]"):
        collected(changed(Reach, step=lambda _, s, a: (s, s[:, :1], s[:, 0] > 9)), *COMPILED)
    assert caplog.messages == []


@pytest.mark.parametrize("preset", ["ppo", pytest.param("sac", marks=pytest.mark.learning)])
def test_a_run_resumes_exactly(preset, loops):
    settings = (*small(preset), *COMPILED, "env.id=tests.tensor_envs:Reach")
    assert_stops_change_nothing(preset, *settings, stops=(2, 5))
    assert loops


def test_many_copies_stepped_one_by_one_are_told_of_a_quicker_way(caplog):
    caplog.set_level(logging.INFO, "treadle")
    for settings in ("env.num_envs=8", "env.num_envs=32 env.id=FrozenLake-v1", "env.num_envs=32"):
        make_envs(config("ppo", *settings.split()))
    (said,) = caplog.messages
    vector = said.partition("env.type=tensor or ")[2].split()[0]
    assert make_envs(config("ppo", "env.num_envs=32", vector)).example.num_envs == 32
