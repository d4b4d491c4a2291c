"""`treadle record`: a trained agent's episodes as a GIF or an MP4."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from ctypes.util import find_library
from itertools import islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np

from engine.checkpoint.run_folder import locate, saved_config
from engine.config.schema import EngineSettings
from engine.environ import changed_environment
from engine.envs.tensor.sources import BUNDLED
from engine.errors import ConfigError
from engine.extras import import_extra, install_command
from engine.notices import log
from middleware.collect.agent_rollout import rollout_of
from middleware.collect.evaluator import own_draws
from treadle.inference.saved import playing
from treadle.outputs import save

_FASTEST_GIF = 50  # frames a second; viewers slow down a faster one
_USUAL_FPS = 30
_TO_DRAW = 'With render_mode="rgb_array", its render() should give [height, width, 3] uint8 arrays of one size.'
_MUJOCO_LIBRARIES = {"egl": "EGL", "osmesa": "OSMesa"}


def record(
    run_dir: Path,
    out: Path | None,
    episodes: int,
    steps: int,
    seed: int | None,
    best: bool,
    trust: bool,
    env: str | None,
) -> dict[str, Any]:
    changes = {"seed": seed, "env.id": env, "env.kwargs.render_mode": "rgb_array"}
    changes |= {"eval.num_envs": 1, "env.subprocess": False}
    if "render_mode" in EngineSettings.of(saved_config(locate(run_dir)[0])).eval.env.kwargs:
        changes["eval.env.kwargs.render_mode"] = "rgb_array"
    changes |= _drawn_by_gymnasium(run_dir, env)
    video = import_extra("imageio.v2", "treadle record", "video")
    with changed_environment(_without_display()), ExitStack() as stack:
        try:
            opened = stack.enter_context(playing(run_dir, best, trust, changes))
        except ConfigError as error:
            if "argument 'render_mode'" not in str(error):
                raise
            raise ConfigError(f"The environment takes no render_mode, so it cannot be filmed. {_TO_DRAW}") from error
        if EngineSettings.of(opened.cfg).env.type == "envpool":
            raise ConfigError("EnvPool draws no pictures. Name the same task's Gymnasium id with --env.")
        stack.callback(_release_mujoco, opened.envs.example)
        out, rollout = out or opened.folder / "agent.gif", rollout_of(opened.policy, opened.envs)
        explore = not EngineSettings.of(opened.cfg).eval.deterministic
        stack.enter_context(own_draws(opened.policy, opened.envs))
        fps = opened.envs.example.metadata.get("render_fps") or _USUAL_FPS
        is_gif = out.suffix.lower() == ".gif"
        stride = -(-fps // _FASTEST_GIF) if is_gif else 1
        if not is_gif:
            import_extra("imageio_ffmpeg", "An MP4", "video")
        how = {"duration": 1000 * stride / fps, "loop": 0} if is_gif else {"fps": fps, "ffmpeg_log_level": "error"}
        with TemporaryDirectory() as scratch:
            made = Path(scratch, f"video{out.suffix.lower()}")
            with closing(video.get_writer(made, mode="I", **how)) as writer:  # on an error too, or ffmpeg goes on
                for frame in islice(_frames(rollout, opened.envs, episodes, explore), 0, steps, int(stride)):
                    writer.append_data(frame if is_gif else _in_whole_blocks(frame))
            save(out, made.read_bytes())
    returns = [episode.reward for episode in rollout.finished]
    if len(returns) < episodes:
        log.warning(f"The recording stops after {steps:,} steps, with {len(returns)} episodes ended. Raise --steps.")
    return {"video": str(out), "episodes": len(returns), "mean_return": fmean(returns) if returns else None}


def _drawn_by_gymnasium(run_dir: Path, env: str | None) -> dict[str, str]:
    """A tensor environment draws nothing, but the bundled ones have Gymnasium's ids."""
    settings = EngineSettings.of(saved_config(locate(run_dir)[0])).env
    if settings.type != "tensor":
        return {}
    if env is None and settings.id not in BUNDLED:
        raise ConfigError("A tensor environment draws no pictures. Name the same task's Gymnasium id with --env.")
    log.info(f"A tensor environment draws no pictures, so this plays Gymnasium's {env or settings.id}.")
    return {"env.type": "gymnasium"}


def _frames(rollout: Any, envs: Any, episodes: int, explore: bool) -> Iterator[np.ndarray]:
    """What the agent sees before each step."""
    rollout.begin()
    shapes = set()
    while len(rollout.finished) < episodes:
        picture = _picture(envs)
        shapes.add(picture.shape)
        if len(shapes) > 1:
            raise ConfigError(f"The environment's pictures change their size. {_TO_DRAW}")
        rollout.step(explore, {})  # before the yield, or the last picture's step would not be taken
        yield picture


def _picture(envs: Any) -> np.ndarray:
    try:
        picture = envs.example.render()
    except NotImplementedError:
        picture = None
    except gym.error.DependencyNotInstalled as error:
        raise ConfigError(f"The environment cannot draw itself: {error}. Try: {install_command('video')}") from None
    except Exception as error:
        hint = " MuJoCo needs EGL or OSMesa. On Debian, run: apt install libosmesa6" if "mujoco" in sys.modules else ""
        raise ConfigError(f"The environment could not draw itself: {error!r}.{hint}") from error
    if not (isinstance(picture, np.ndarray) and picture.shape[2:] in ((3,), (4,)) and picture.dtype == np.uint8):
        raise ConfigError(f"The environment drew no colour picture. {_TO_DRAW}")
    return picture[..., :3].copy()


def _release_mujoco(env: Any) -> None:
    """Gymnasium frees its viewer again as Python exits, which OSMesa answers with tracebacks."""
    renderer = getattr(getattr(env, "unwrapped", env), "mujoco_renderer", None)
    if renderer is not None:
        renderer.close()
        renderer.viewer, renderer._viewers = None, {}


def _in_whole_blocks(frame: np.ndarray) -> np.ndarray:
    """The codec works on blocks of 16 pixels, and would otherwise stretch the picture."""
    return np.pad(frame, [(0, -frame.shape[0] % 16), (0, -frame.shape[1] % 16), (0, 0)], mode="edge")


def _without_display() -> dict[str, str]:
    drivers = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):  # left to itself, MuJoCo would ask for a window
        found = [backend for backend, library in _MUJOCO_LIBRARIES.items() if find_library(library)]
        drivers |= {"MUJOCO_GL": found[0]} if found else {}
    return {name: os.environ.get(name, value) for name, value in drivers.items()}
