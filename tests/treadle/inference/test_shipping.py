"""`treadle export`, `record` and `new`."""

import sys
from ctypes.util import find_library
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import treadle
from engine import ConfigError
from engine.data.columns import leaves, select
from engine.envs.spaces import SpaceReader
from tests.helpers import Spy
from tests.policies.recipes import Strict, brief
from tests.treadle.cli.test_cli import treadle as command
from treadle.cli import video
from treadle.inference import exporting
from treadle.training import run

slow = pytest.mark.learning
VECTOR, THREE = spaces.Box(-5, 5, (3,)), spaces.Discrete(3, start=1)
ARM = spaces.Dict(angles=spaces.Box(0, 0.1, (2,)), grip=spaces.MultiBinary(2), tool=THREE)
NORMALISED = "policy.normalize.observations=true"
CASES = {
    "all-at-once": ("ppo", (VECTOR, THREE, True), NORMALISED, "policy.model.memory=lstm", "env.frame_stack=2"),
    "scaled": ("sac", (spaces.Box(-5, 5, (3,), np.float64), spaces.Box(2, 9, (2,)), False)),
    "parts": ("ppo", (spaces.Dict(a=VECTOR, b=THREE), ARM, False), "env.frame_stack=3"),
    "pixels": ("dqn", (spaces.Box(0, 255, (12, 12), np.uint8), THREE, False), "env.frame_stack=2"),
    "rainbow": ("rainbow", (VECTOR, THREE, True)),
    "r2d2": ("r2d2", (VECTOR, THREE, False)),
    "td3": ("td3", (VECTOR, spaces.Box(2, 9, (2,)), False), "policy.action_noise=ornstein-uhlenbeck"),
}


def strict(case):
    return Strict(*CASES[case][1])


def trained(preset, *assignments):
    return Path(run(brief(preset, "run.env_steps=40", "eval.episodes=1", *assignments), None, None, False)[0].run_dir)


@pytest.mark.parametrize("case", ["all-at-once", *(pytest.param(case, marks=slow) for case in list(CASES)[1:])])
def test_onnxruntime_acts_as_the_agent_does(case, monkeypatch):
    preset, _, *settings = CASES[case]
    folder = trained(preset, f"env.id={__name__}:strict", f"env.kwargs.case={case}", *settings)
    agents = [treadle.load(folder) for _ in range(2)]
    torch.manual_seed(0)  # a trained agent's actions depend on all that it sees; a new one's hardly do
    weights = {name: torch.randn_like(each) / 2 for name, each in agents[0].policy.model.named_parameters()}
    for agent in agents:
        agent.policy.set_weights({**agent.policy.get_weights(), **weights})
    monkeypatch.setattr(exporting, "load", lambda *_, **__: agents[0])
    session = onnxruntime.InferenceSession(exporting.export(folder, None, None, False, False)["model"])
    dtypes = {"float": np.float32, "double": np.float64}
    state = {
        each.name: np.zeros((2, *each.shape[1:]), dtypes.get(each.type[7:-1], each.type[7:-1]))
        for each in session.get_inputs()
        if each.name.startswith("state")
    }
    envs, reader, seen = [strict(case) for _ in agents], SpaceReader(agents[0].observation_space), set()
    for step in range(30):
        observed = [env.reset(seed=2 * step + index)[0] for index, env in enumerate(envs)]
        if step == 11:
            agents[1].reset()
            for column in state.values():
                column[1] = 0
        obs = {".".join(path): part for path, part in leaves(reader.joined(observed), ("obs",))}
        names = [each.name for each in session.get_outputs()]
        results = dict(zip(names, session.run(None, obs | state), strict=True))
        state = {name: results[f"next_{name}"] for name in state}
        for index, agent in enumerate(agents):
            for path, part in leaves(agent.act(observed[index]), ("action",)):
                assert select(results, index)[".".join(path)] == pytest.approx(part, abs=1e-3)
                seen.add(str(part))
    assert len(seen) > 1
    assert str(Path(treadle.__file__).parents[1]).encode() not in (folder / "agent.onnx").read_bytes()


class Brightening(gym.Env):
    """Each picture's brightness is 40 times the step."""

    observation_space, action_space = VECTOR, THREE
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(3, np.float32), 1.0, self.steps == 4, False, {}

    def render(self):
        return np.full((20, 30, 3), 40 * self.steps, np.uint8)


def filmed(folder, out=None, episodes=1, steps=1000):
    return video.record(folder, out, episodes, steps, None, False, False, None)


@pytest.mark.parametrize("out", [None, Path("films/agent.mp4")])
def test_a_recording_has_each_step_in_order(out):
    result = filmed(folder := trained("dqn", f"env.id={__name__}:Brightening"), out, episodes=2)
    assert result == {"video": str(out or folder / "agent.gif"), "episodes": 2, "mean_return": 4}
    assert [frame.mean() / 40 for frame in iio.imiter(result["video"])] == pytest.approx([0, 1, 2, 3] * 2, abs=0.1)


def test_cartpole_is_filmed_with_no_display_and_a_cut_is_mentioned(monkeypatch, said):
    monkeypatch.delenv("DISPLAY", raising=False)
    frames = iio.imread(filmed(trained("ppo"), steps=5)["video"])
    assert frames.shape[1:3] == (400, 600)
    assert frames.std() > 0
    assert any(said("Raise --steps"))


def test_an_episode_that_just_fits_is_not_cut(said):
    assert filmed(trained("dqn", f"env.id={__name__}:Brightening"), steps=4)["mean_return"] == 4
    assert not any(said("Raise --steps"))


@pytest.mark.parametrize(
    ("shape", "message"), [(lambda step: (8, 8, 1), "no colour picture"), (lambda step: (8 + step, 8, 3), "their size")]
)
def test_pictures_that_make_no_film_are_refused(shape, message, monkeypatch):
    monkeypatch.setattr(Brightening, "render", lambda self: np.zeros(shape(self.steps), np.uint8))
    with pytest.raises(ConfigError, match=message):
        filmed(trained("dqn", f"env.id={__name__}:Brightening"))


def test_an_environment_that_cannot_draw_says_so():
    with pytest.raises(ConfigError, match="takes no render_mode"):
        filmed(trained("dqn", "env.id=tests.helpers:Counter"))


@slow
@pytest.mark.parametrize("library", ["EGL", "OSMesa"])
def test_mujoco_is_filmed_with_no_display(library, monkeypatch):
    if not find_library(library):
        pytest.skip(f"needs {library}")
    for name in ("DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    if library == "OSMesa":
        monkeypatch.setenv("MUJOCO_GL", "osmesa")
    done = command("record", str(trained("ppo", "env.id=InvertedPendulum-v5")), "--out", "pole.gif")
    assert (done.returncode, done.stderr) == (0, "")
    assert iio.imread("pole.gif").std() > 0


@slow
def test_each_of_several_agents_has_a_file_of_its_own():
    folder = Path(treadle.train("networked-pg", "run.env_steps=16", "eval.episodes=1", progress=False).run_dir)
    for name in ("agent_0", "agent_1"):
        exporting.export(folder, None, name, False, False)
    assert sorted(path.name for path in folder.glob("*.onnx")) == ["agent_0.onnx", "agent_1.onnx"]


class Branching(torch.nn.Linear):
    def __init__(self, observation_space, action_space):
        super().__init__(4, 2)

    def forward(self, obs):
        return super().forward(obs if obs.sum() > 0 else -obs)


@slow
def test_a_network_that_cannot_be_exported_gets_one_message(capsys):
    with pytest.raises(ConfigError, match="torch.where"):
        exporting.export(trained("dqn", f"policy.model.type={__name__}:Branching"), None, None, False, False)
    assert "def forward" not in capsys.readouterr().err


def test_a_policy_that_cannot_be_traced_is_refused(monkeypatch):
    monkeypatch.setattr(exporting, "load", lambda *_, **__: SimpleNamespace(policy=Spy()))
    with pytest.raises(ConfigError, match="build_policy"):
        exporting.export(Path("anywhere"), None, None, False, False)


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ConfigError, match="Run: pip install 'onnx>=[0-9.]+' 'onnxscript>="):
        exporting.export(Path("anywhere"), None, None, False, False)
