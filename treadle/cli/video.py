"""`treadle record`: a trained agent's episodes as a GIF or an MP4."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from engine.checkpoint.run_folder import locate, saved_config
from engine.config.schema import EngineSettings
from engine.environ import changed_environment
from engine.envs import drawing
from engine.envs.pool import Pool
from engine.envs.tensor.sources import BUNDLED
from engine.errors import ConfigError
from engine.extras import import_extra
from engine.notices import log
from middleware.collect.agent_rollout import rollout_of
from middleware.collect.evaluator import own_draws
from treadle.inference.saved import playing
from treadle.outputs import save

_FASTEST_GIF = 50  # frames a second; viewers slow down a faster one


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
    with changed_environment(drawing.without_display()), ExitStack() as stack:
        try:
            opened = stack.enter_context(playing(run_dir, best, trust, changes))
        except ConfigError as error:
            raise drawing.explained(error) from error
        # EnvPool's MuJoCo ends the whole process where it cannot set up OpenGL.
        if isinstance(pool := getattr(opened.envs.example, "unwrapped", None), Pool) and not pool.plays_atari:
            raise ConfigError("Of EnvPool's tasks, only Atari's can be filmed. Name a Gymnasium id with --env.")
        stack.callback(drawing.release_mujoco, opened.envs.example)
        out, rollout = out or opened.folder / "agent.gif", rollout_of(opened.policy, opened.envs)
        explore = not EngineSettings.of(opened.cfg).eval.deterministic
        stack.enter_context(own_draws(opened.policy, opened.envs))
        fps = drawing.frames_per_second(opened.envs)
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
        picture = drawing.picture(envs)
        shapes.add(picture.shape)
        if len(shapes) > 1:
            raise ConfigError(f"The environment's pictures change their size. {drawing.TO_DRAW}")
        rollout.step(explore, {})  # before the yield, or the last picture's step would not be taken
        yield picture


def _in_whole_blocks(frame: np.ndarray) -> np.ndarray:
    """The codec works on blocks of 16 pixels, and would otherwise stretch the picture."""
    return np.pad(frame, [(0, -frame.shape[0] % 16), (0, -frame.shape[1] % 16), (0, 0)], mode="edge")
