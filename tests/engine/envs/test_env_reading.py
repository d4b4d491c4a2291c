"""What an environment gives is read as it was meant, or refused, however the environment is stepped."""

import os
import random
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import treadle
from engine import ConfigError, load_dataset, make_agent_envs, make_envs, task
from engine.envs.checks import CheckedEnv, build_in_worker
from engine.envs.spaces import SpaceReader
from engine.envs.tensor.spaces import read_observations
from policies import PPOPolicy
from tests.engine.envs.test_env_options import IN_PROCESS, rows_of
from tests.engine.envs.test_evaluation import evaluated, train
from tests.helpers import Counter, config, listed
from tests.middleware.collect.test_resumed_episodes import assert_goes_on_exactly
from tests.resume.stopping import resume
from treadle.games.arms import Arms
from treadle.inference.saved import evaluate_run

BYTES = spaces.Box(0, 255, (2,), np.uint8)
ZEROS = np.zeros(2, np.uint8)


class Gives(gym.Env):
    """Starts at zero, and then gives this observation and reward."""

    observation_space, action_space = BYTES, spaces.Discrete(2)

    def __init__(self, value=ZEROS, reward=1.0, first=ZEROS):
        self.value, self.reward, self.first = value, reward, first

    def reset(self, *, seed=None, options=None):
        return self.first, {}

    def step(self, action):
        return self.value, self.reward, True, False, {}


@pytest.mark.parametrize("kind", IN_PROCESS)
@pytest.mark.parametrize("value", [0.2, 300, 300.0, -1, np.nan])
def test_a_value_that_a_byte_cannot_hold_is_refused(kind, value):
    with pytest.raises(ConfigError, match=f"it holds {value:g}, which uint8 cannot"):
        rows_of(kind, partial(Gives, np.array([3, value])), 1)


def test_that_holds_in_workers_batches_and_tensors_and_for_categories():
    worker = build_in_worker(partial(Gives, np.array([3, 0.2])), CheckedEnv, 0, os.getpid())
    worker.reset(seed=0)
    for read in (
        lambda: worker.step(0),
        lambda: make_envs(config(), env=AsyncVectorEnv([partial(Gives, first=np.full(2, 0.2))])),
        lambda: SpaceReader(BYTES).batch(np.full((3, 2), 0.2)),
        lambda: SpaceReader(spaces.Discrete(3)).one(0.2),
        lambda: SpaceReader(spaces.Box(0, 1, (1,), bool)).one([0.2]),
    ):
        with task.start(), pytest.raises(ConfigError, match=r"it holds 0\.2"):
            read()
    for dtype in (torch.float32, torch.int64):
        with pytest.raises(ConfigError, match=r"Give it as torch\.uint8"):
            read_observations(BYTES, torch.ones(1, 2, dtype=dtype), 1, torch.device("cpu"), "It")
    assert rows_of("serial", partial(Gives, np.array([3.0, 255.0])), 1)[0].next_obs.tolist() == [[3, 255]]


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [(0, lambda obs: obs[:, :1], r"has shape \(1,\)"), (1, lambda reward: np.ones((2, 2)), "one number each")],
)
def test_a_vector_environments_shapes_are_checked(part, change, message):
    class Changed(VectorWrapper):
        def step(self, actions):
            return tuple(change(each) if index == part else each for index, each in enumerate(self.env.step(actions)))

    with pytest.raises(ConfigError, match=message):
        rows_of(AutoresetMode.NEXT_STEP, Gives, 1, count=2, env={"wrappers": [Changed]})


@pytest.mark.parametrize("reward", [torch.tensor(2.0), torch.tensor([2.0], requires_grad=True).bfloat16()])
def test_a_tensor_is_a_reward(reward):
    class Paying(Arms):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, dict.fromkeys(rewards, reward), *rest

    make = partial(Gives, reward=reward)
    assert evaluated(make) == evaluated(SyncVectorEnv([make])) == (2, 1)
    games = make_agent_envs(config(), env=partial(Paying, 1))
    games.reset()
    assert games.games[0].step({"agent_0": np.array(0)})["agent_0"].reward == 2
    with pytest.raises(ConfigError, match=r"one number, and has shape \(2,\)"):
        evaluated(partial(Gives, reward=torch.ones(2)))


class OneAllowed(Counter):
    """Allows the action that equals its count, and pays for that one."""

    action_space = spaces.Discrete(3)

    def action_masks(self):
        return [action == self.count[0] for action in range(3)]

    def step(self, action):
        legal = action == self.count[0]
        observation, _, *rest = super().step(action)
        return observation, float(legal), *rest


@pytest.mark.parametrize("kind", [*IN_PROCESS, "async"])
def test_masks_come_from_the_method(kind):
    if kind == "async":
        rows = rows_of("serial", lambda num_envs: AsyncVectorEnv([OneAllowed]), 5)[0]
    else:
        rows = rows_of(kind, OneAllowed, 5)[0]
    assert rows.obs.action_mask[:4].tolist() == [[1, 0, 0], [0, 1, 0]] * 2


def test_no_illegal_action_is_taken_and_a_faulty_method_is_named(said):
    result, folder = train("eval.deterministic=false", env=OneAllowed)
    assert result.eval_return == 2
    assert treadle.load(folder).act(np.zeros(1), action_mask=[0, 0, 1]) == 2
    with pytest.raises(ConfigError, match=r"action_masks\(\) gave .* each of the 4 actions"):
        make_envs(config(), env=type("More", (OneAllowed,), {"action_space": spaces.Discrete(4)})).reset()
    make_envs(config(), env=type("Flags", (OneAllowed,), {"action_space": spaces.MultiBinary(3)}))
    assert said("action_masks() is not used") == [True]


def without_line(folder, key):
    """As the config of a release that lacked this setting."""
    saved = folder / "config.yaml"
    saved.write_text("".join(line for line in saved.read_text().splitlines(True) if key not in line))


def test_a_run_from_before_the_method_was_read_still_opens_and_resumes():
    result, folder = train("env.mask_from_method=false", env=OneAllowed)
    without_line(folder, "mask_from_method")
    assert evaluate_run(folder, None, None)["eval_return"] == result.eval_return
    assert resume(folder, "run.env_steps=30").env_steps == 30


def test_a_list_becomes_an_array_where_one_is_wanted():
    def scaled(env, weight):
        total = weight.sum()
        return gym.wrappers.TransformReward(env, lambda reward: total)

    def annotated(env, weight: np.ndarray):
        return gym.wrappers.TransformReward(env, lambda reward: max(2 * weight))

    def listing(env, weight):
        return gym.wrappers.TransformReward(env, lambda reward: len(weight + weight))

    for wrapper, reward in [(scaled, 5), (annotated, 6), (listing, 4)]:
        assert evaluated(Gives, env={"wrappers": [{"type": wrapper, "kwargs": {"weight": [2, 3]}}]}) == (reward, 1)
    assert evaluated(lambda weight: Gives(reward=weight.sum()), "env.kwargs.weight=[2, 3]") == (5, 1)
    with pytest.raises(ConfigError, match="env.wrappers.0: scaled cannot wrap.*'str' object has no attribute"):
        evaluated(Gives, env={"wrappers": [{"type": scaled, "kwargs": {"weight": "x"}}]})


class OwnGenerator(Counter):
    def __init__(self, kind):
        super().__init__(4)
        self.kind, self.simulator = kind, {}

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.keep(self.kind(seed))
        self.generator().random()
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.generator().random(), *rest

    def keep(self, generator):
        self.rng = generator

    def generator(self):
        return self.rng


class BehindAProperty(OwnGenerator):
    np_random = property(lambda self: self.simulator.get("random"))

    def keep(self, generator):
        self.simulator["random"] = generator

    def generator(self):
        return self.np_random


class InAGame(OwnGenerator):
    """The game also remembers its last action from one episode to the next."""

    def __init__(self, kind):
        super().__init__(kind)
        self.game = SimpleNamespace(random=kind(), last_action=0)

    def keep(self, generator):
        self.game.random = generator

    def generator(self):
        return self.game.random

    def step(self, action):
        observation, reward, *rest = super().step(action)
        before, self.game.last_action = self.game.last_action, int(action) + 1
        return observation, reward + before, *rest


@pytest.mark.parametrize("env", [OwnGenerator, BehindAProperty, InAGame])
@pytest.mark.parametrize("kind", [np.random.RandomState, np.random.default_rng, random.Random])
def test_an_environment_with_a_generator_of_its_own_resumes_exactly(env, kind, said):
    assert_goes_on_exactly(env=partial(env, kind), stops=[1, 3])
    assert said("") == []


@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"])
def test_minatar_resumes_exactly(game, said):
    pytest.importorskip("minatar")
    sticky = "env.kwargs={max_episode_steps: 5, sticky_action_prob: 0.7}"
    assert_goes_on_exactly(f"env.id=MinAtar/{game}-v0", sticky, stops=[2, 4, 6])
    assert not any(said("cannot go on"))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("outer", [[], [VectorWrapper]])
def test_infos_may_come_as_a_list(mode, outer):
    rows, ctx, _ = rows_of(mode, Counter, 2, count=2, env={"wrappers": ["DictInfoToList", *outer]})
    assert (listed(rows, "next_obs"), ctx.metrics["collect/success"]) == ([1, 2, 1, 2], [1, 1])


def test_installed_packages_register_their_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(gym.envs.registration, "registry", known := {})
    monkeypatch.setattr(gym, "registry", known)
    monkeypatch.delitem(sys.modules, "ale_py", raising=False)
    register = "import gymnasium as gym\ndef add(name='Small/Game-v1'): gym.register(name, 'tests.helpers:Counter')\n"
    Path("small_games.py").write_text(register)
    Path("ale_py.py").write_text(f"{register}add('ALE/Pong-v5')\nadd('PongNoFrameskip-v4')\n")
    (declared := tmp_path / "small_games-1.dist-info").mkdir()
    (declared / "METADATA").write_text("Name: small_games\n")
    (declared / "entry_points.txt").write_text("[gymnasium.envs]\nSmall = small_games:add\n")
    try:
        for name in ("ALE/Pong-v5", "PongNoFrameskip-v4", "Small/Game-v1"):
            known.clear()
            sys.modules.pop("ale_py", None)
            assert make_envs(config("dqn", f"env.id={name}")).name == "Counter"
        with pytest.raises(ConfigError, match="pip install ale-py"):
            make_envs(config("dqn", "env.id=ALE/Nothing-v5"))
    finally:
        sys.modules.pop("ale_py", None)


def test_pettingzoos_registry_is_read():
    if not hasattr(pytest.importorskip("pettingzoo"), "parallel_registry"):
        pytest.skip("this PettingZoo has no registry")
    assert make_agent_envs(config(), env="classic/tictactoe-v3").turn_based
    assert not make_agent_envs(config(), env="mpe/simple").turn_based
    with pytest.raises(ConfigError, match="Did you mean 'classic/tictactoe"):
        make_agent_envs(config(), env="classic/tictacto-v3")


@pytest.mark.parametrize(
    ("space", "model", "says"),
    [
        (spaces.Box(0, 1, (10, 10, 4), bool), {}, True),
        (spaces.Dict(view=spaces.Box(0, 1, (3, 8, 8))), {}, True),
        (spaces.Box(0, 1, (10, 10, 4), bool), {"encoder": "flat"}, False),
        (spaces.Box(0, 1, (10, 10, 4), bool), {"encoder": "a3c"}, False),
        (spaces.Box(0, 1, (10, 10)), {}, False),
    ],
)
def test_an_image_is_not_flattened_in_silence(space, model, says, said):
    policy = PPOPolicy(space, spaces.Discrete(2), {"model": model})
    assert said("set policy.model.encoder=a3c") == [True] * says
    convolves = any(isinstance(each, torch.nn.Conv2d) for each in policy.model.modules())
    assert convolves == (model.get("encoder") == "a3c")


def write_steps(count, terminals=(), **more):
    columns = {"observations": np.zeros((count, 4)), "actions": np.zeros(count), "rewards": np.ones(count)}
    np.savez("steps.npz", **columns, terminals=np.isin(np.arange(count), terminals), **more)


@pytest.mark.parametrize("kind", ["gymnasium", "tensor", "envpool"])
def test_a_file_without_timeouts_is_cut_at_the_time_limit(kind, said):
    if kind == "envpool":
        pytest.importorskip("envpool")
    envs = make_envs(config("dqn", f"env.type={kind}", "env.kwargs.max_episode_steps=4"))
    write_steps(16, terminals=[5])
    data = load_dataset("steps.npz", envs)
    assert data.returns.tolist() == [4, 2, 4, 4, 2]
    assert (
        np.flatnonzero(data.rows.truncated).tolist() == np.flatnonzero(~data.rows.complete).tolist() == [3, 9, 13, 15]
    )
    assert said("3 episodes are cut at the environment's time limit of 4") == [True]
    assert load_dataset({"source": "steps.npz", "cut_at_time_limit": False}, envs).returns.tolist() == [6, 10]
    write_steps(16, terminals=[5], timeouts=np.zeros(16))
    assert load_dataset("steps.npz", envs).returns.tolist() == [6, 10]


def test_ends_that_may_be_misread_are_said(said):
    write_steps(300)
    load_dataset({"source": "steps.npz", "action_space": {"n": 2}})
    write_steps(8, terminals=[3, 7])
    load_dataset("steps.npz", gym.make("CartPole-v1", max_episode_steps=4))
    assert said("300 rows are one episode") == [True, False]
    assert said("2 of its episodes have `terminals` at the time limit") == [False, True]


def test_a_run_from_before_files_were_cut_still_resumes():
    write_steps(16)
    settings = ["data.source=steps.npz", "env.id=CartPole-v1", "env.kwargs.max_episode_steps=4", "eval.episodes=1"]
    settings += ["run.env_steps=2", "run.compile=false", "data.cut_at_time_limit=false"]
    folder = Path(treadle.train("bc", *settings, progress=False).run_dir)
    without_line(folder, "cut_at_time_limit")
    assert resume(folder, "run.env_steps=4").updates == 4
