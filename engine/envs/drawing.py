"""Pictures of an environment."""

import os
import sys
from collections.abc import Mapping
from ctypes.util import find_library
from typing import Any

import gymnasium as gym
import numpy as np

from engine.config.schema import EngineSettings
from engine.envs.make import Envs, training_factory
from engine.envs.tensor.sources import BUNDLED
from engine.errors import ConfigError
from engine.extras import install_command
from engine.runner.task import task

TO_DRAW = 'With render_mode="rgb_array", its render() should give [height, width, 3] uint8 arrays of one size.'
_USUAL_FPS = 30
_MUJOCO_LIBRARIES = {"egl": "EGL", "osmesa": "OSMesa"}


def make_drawing_envs(cfg: Mapping[str, Any], like: Envs) -> Envs:
    """One more of training's environments, which draws. The current task closes it when it ends."""
    settings = EngineSettings.of(cfg)
    source, kind = settings.env.id if like.source is None else like.source, settings.env.type
    if kind == "envpool" or (kind == "tensor" and source not in BUNDLED):
        raise ConfigError(f"With env.type={kind}, it draws no pictures. Train on the same task's Gymnasium version.")
    changes: dict[str, Any] = {"type": "gymnasium", "subprocess": False}
    if getattr(like.example, "render_mode", None) != "rgb_array":
        changes["kwargs"] = {**settings.env.kwargs, "render_mode": "rgb_array"}
    settings.env = settings.env.model_copy(update=changes)
    try:
        envs = Envs(training_factory(settings, source, 1), 1, settings.seed, settings.env, evaluation=True)
    except ConfigError as error:
        raise explained(error) from error
    if envs.example.unwrapped is like.example.unwrapped:
        raise ConfigError("That needs an environment of its own. Give env= a function that builds a new one.")
    task.defer(envs.close)
    task.defer(release_mujoco, envs.example)
    if envs.num_envs > 1:
        raise ConfigError(
            f"This vector environment has {envs.num_envs} copies, and a clip shows one. Name a plain one."
        )
    return envs


def explained(error: ConfigError) -> ConfigError:
    """An error in building an environment that was asked to draw."""
    if "argument 'render_mode'" in str(error):
        return ConfigError(f"The environment takes no render_mode, so it cannot be filmed. {TO_DRAW}")
    return ConfigError(str(error))


def frames_per_second(envs: Any) -> float:
    return envs.example.metadata.get("render_fps") or _USUAL_FPS


def picture(envs: Any) -> np.ndarray:
    try:
        drawn = envs.example.render()
    except NotImplementedError:
        drawn = None
    except gym.error.DependencyNotInstalled as error:
        raise ConfigError(f"The environment cannot draw itself: {error}. Try: {install_command('video')}") from None
    except Exception as error:
        hint = " MuJoCo needs EGL or OSMesa. On Debian, run: apt install libosmesa6" if "mujoco" in sys.modules else ""
        raise ConfigError(f"The environment could not draw itself: {error!r}.{hint}") from error
    drawn = drawn[0] if isinstance(drawn, tuple) and drawn else drawn  # a vector environment draws each copy
    if not (isinstance(drawn, np.ndarray) and drawn.shape[2:] in ((3,), (4,)) and drawn.dtype == np.uint8):
        raise ConfigError(f"The environment drew no colour picture. {TO_DRAW}")
    return drawn[..., :3].copy()


def release_mujoco(env: Any) -> None:
    """Gymnasium frees its viewer again as Python exits, which OSMesa answers with tracebacks."""
    renderer = getattr(getattr(env, "unwrapped", env), "mujoco_renderer", None)
    if renderer is not None:
        renderer.close()
        renderer.viewer, renderer._viewers = None, {}


def without_display() -> dict[str, str]:
    """The environment variables under which simulators draw with no window."""
    drivers = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):  # left to itself, MuJoCo would ask for a window
        found = [backend for backend, library in _MUJOCO_LIBRARIES.items() if find_library(library)]
        drivers |= {"MUJOCO_GL": found[0]} if found else {}
    return {name: os.environ.get(name, value) for name, value in drivers.items()}
