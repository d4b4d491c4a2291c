import multiprocessing
import os
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from engine import ConfigError, TreadleError, checkpoint, make_envs, task
from engine.data.batch import to_arrays
from engine.data.layouts import stream_rows
from engine.envs.spaces import space_from_state, space_to_state
from middleware import StepCollector
from tests.helpers import Counter, Spy, config, listed, run

KINDS = ["in process", "subprocess", *AutoresetMode]


def collect(kind, steps, **counter):
    """The valid rows of a Counter stepped in the given way, and the context."""
    cfg = config("dqn", f"policy.collect.steps_per_env={steps}", f"env.subprocess={kind == 'subprocess'}")
    make = partial(Counter, **counter)
    with task.start():
        env = SyncVectorEnv([make], autoreset_mode=kind) if isinstance(kind, AutoresetMode) else make
        ctx = run(StepCollector(cfg, Spy(), make_envs(cfg, env=env)))
    assert not multiprocessing.active_children()
    return stream_rows(to_arrays(ctx.trajectories), time_axis=0)[0], ctx


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_of_stepping_gives_the_same_rows(kind):
    rows, ctx = collect(kind, steps=6 if kind is AutoresetMode.NEXT_STEP else 4, length=2)
    assert list(zip(*listed(rows, "obs", "next_obs"), strict=True)) == [(0, 1), (1, 2), (0, 1), (1, 2)]
    assert listed(rows, "reward", "terminated", "discount") == [[1, 2] * 2, [False, True] * 2, [0.5, 0] * 2]
    assert (ctx.env_step, ctx.env_episode) == (4, 2)
    assert [ctx.metrics[f"collect/{name}"] for name in ("return", "length", "success")] == [[3, 3], [2, 2], [1, 1]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_reused_array_inside_a_dict_is_copied(kind):
    rows, _ = collect(kind, steps=3, length=3, in_dict=True)
    assert (listed(rows.obs, "values"), listed(rows.next_obs, "values")) == ([0, 1, 2], [1, 2, 3])


@pytest.mark.parametrize("kind", ["in process", *AutoresetMode])
@pytest.mark.parametrize(("end", "target"), [("truncated", 6), ("terminated", 1), ("both", 1)])
def test_only_termination_removes_the_bootstrap(kind, end, target):
    rows, _ = collect(kind, steps=2, length=1, end=end)
    value = {1: 10, 0: 100}  # of the final observation, and of the next episode's first
    assert rows.reward[0] + rows.discount[0] * value[rows.next_obs[0, 0]] == target


def first_observations(*assignments, evaluation=False, node=0):
    with task.start():
        task.router.index = node
        envs = make_envs(config("dqn", "env.num_envs=2", "eval.num_envs=2", *assignments), evaluation)
        return envs.reset()[:, 0].tolist() + envs.reset()[:, 0].tolist()


def test_each_environment_has_its_own_repeatable_seed():
    usual = first_observations()
    assert usual == first_observations() == first_observations("env.subprocess=true")
    others = first_observations("seed=1") + first_observations(evaluation=True) + first_observations(node=1)
    assert len(set(usual + others)) == 16


def test_environments_start_on_the_first_reset_and_close_with_the_task():
    built, closed = [], []

    class Tracked(Counter):
        def __init__(self):
            super().__init__()
            built.append(self)

        def close(self):
            closed.append(self)

    with task.start():
        envs = make_envs(config("dqn", "env.num_envs=3"), env=Tracked)
        assert len(built) == 1
        envs.reset()
    assert len(built) == 3
    assert closed == built


@pytest.mark.parametrize(("name", "subprocess"), [("Mine-v0", False), ("Mine-v0", True), ("make", False)])
def test_a_module_in_the_current_folder_supplies_the_environment(tmp_path, name, subprocess):
    module = f"my_env_{tmp_path.name[-1]}"
    (tmp_path / f"{module}.py").write_text(
        "import gymnasium as gym\n"
        "def make(g): return gym.make('Pendulum-v1', g=g).unwrapped\n"
        f"gym.register('Mine-v0', '{module}:make', max_episode_steps=1)\n"
    )
    with task.start():
        envs = make_envs(config("ppo", f"env.id={module}:{name}", "env.kwargs.g=1e0", f"env.subprocess={subprocess}"))
        envs.reset()
        assert envs.step(np.zeros((1, 1))).truncated == [name == "Mine-v0"]
        assert envs.attribute("g") == 1.0
    del gym.registry["Mine-v0"]


def test_actions_reach_the_environment_inside_its_space():
    class Strict(Counter):
        action_space = spaces.Box(np.array([0.0, -1]), np.array([10.0, 3]), dtype=np.float64)

        def step(self, action):
            self.action = action
            return super().step(action)

    envs, actions = make_envs(config("ppo"), env=Strict), np.float32([[-5, 7]])
    envs.reset()
    envs.step(actions)
    assert (envs.example.action.tolist(), envs.example.action.dtype, actions.tolist()) == ([0, 3], float, [[-5, 7]])


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("env.id=CartPol-v1", "unknown environment 'CartPol-v1'.*CartPole"),
        ("env.id=CartPole-v9", "unknown environment.*v1"),
        ("env.id=nowhere:Env-v0", "cannot import 'nowhere'"),
        ("env.id=treadle.envs:Lok", "unknown environment 'treadle.envs:Lok'"),
        ("env.id=script:<lambda>", "cannot be imported. Move it"),
        ("env.id=builtins:object", "not a Gymnasium Env"),
        ("env.kwargs.gravty=1", "gravty.*env.kwargs"),
    ],
)
def test_an_environment_that_cannot_be_built_is_named(assignment, message):
    with pytest.raises(ConfigError, match=message):
        make_envs(config("dqn", assignment))


def test_settings_that_a_vector_environment_would_ignore_are_refused():
    with pytest.raises(ConfigError, match="Set env.num_envs=2"):
        make_envs(config(), env=SyncVectorEnv([Counter] * 2))
    with pytest.raises(ConfigError, match="env.subprocess"):
        make_envs(config("dqn", "env.subprocess=true"), env=SyncVectorEnv([Counter]))


def test_one_environment_cannot_stand_for_several():
    only = Counter()
    with pytest.raises(ConfigError, match="same object twice"):
        make_envs(config("dqn", "env.num_envs=2"), env=lambda: only).reset()


def test_spaces_survive_a_checkpoint(tmp_path):
    parts = (spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2]), spaces.MultiDiscrete([2, 3], start=[1, 10]))
    space = spaces.Dict(b=spaces.Box(-np.inf, 1, (2,), np.float64), a=spaces.Tuple(parts * 4))
    assert space_from_state(checkpoint.load(checkpoint.save(tmp_path, 0, space_to_state(space)))) == space


class Quirky(Counter):
    def __init__(self, step=lambda result: result, reset=lambda result: result):
        super().__init__()
        self.change_step, self.change_reset = step, reset

    def reset(self, **options):
        return self.change_reset(super().reset(**options))

    def step(self, action):
        return self.change_step(super().step(action))


class Seedless(Counter):
    def reset(self):
        return super().reset()


def first_step(env, subprocess=False):
    with task.start():
        envs = make_envs(config("dqn", f"env.subprocess={subprocess}"), env=env)
        envs.reset()
        return envs.step(np.zeros(1, int))


@pytest.mark.parametrize("subprocess", [False, True])
def test_a_reward_may_be_an_array_of_one_and_info_may_be_none(subprocess):
    step = first_step(partial(Quirky, step=lambda r: (r[0], np.array([2]), np.True_, 0, None)), subprocess)
    assert (step.reward, step.terminated, step.truncated) == ([2], [True], [False])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (partial(Quirky, step=lambda result: result[:4]), "step should return"),
        (partial(Quirky, step=lambda result: (result[0], [1, 2], *result[2:])), "reward should be one number"),
        (partial(Quirky, reset=lambda result: result[0]), "reset should return"),
        (Seedless, "does not take `seed`"),
    ],
)
def test_an_environment_that_breaks_gymnasiums_interface_is_told_how(env, message):
    with pytest.raises(ConfigError, match=message):
        first_step(env)


def test_a_worker_that_dies_is_reported_and_none_is_left():
    with pytest.raises(TreadleError, match="process died"):
        first_step(partial(Quirky, step=lambda result: os._exit(1)), subprocess=True)
    assert not multiprocessing.active_children()


def test_workers_global_generators_are_seeded():
    noisy = partial(Quirky, step=lambda result: (result[0], np.random.random(), *result[2:]))
    assert first_step(noisy, subprocess=True).reward == first_step(noisy, subprocess=True).reward


def test_what_an_environments_subprocess_imports_needs_no_torch():
    modules = ", ".join(f"engine.envs.{name}" for name in ("sources", "wrappers", "checks", "restore", "mask_method"))
    done = subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"])
    assert done.returncode == 0
