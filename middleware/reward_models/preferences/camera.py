"""Filming a policy for a person to watch, in an environment of its own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from itertools import islice, takewhile
from typing import Any

import numpy as np
from PIL import Image

from engine.environ import changed_environment
from engine.envs.drawing import frames_per_second, make_drawing_envs, picture, without_display
from engine.envs.make import Envs
from engine.errors import ConfigError
from engine.notices import Notices
from engine.runner.task import task
from middleware.collect.evaluator import own_draws, share_statistics
from middleware.collect.rollout import Rollout, fragment_of
from middleware.reward_models.preferences.segments import COLUMNS, Segment, SegmentCutter
from policies.core.contract import Policy

_LARGEST = 360  # pixels, on a clip's longer side
_PAUSE = 500  # milliseconds on the last picture, which shows where a loop ends


class Camera:
    """Its steps are not training's: nothing learns from them but the reward, and they are not counted."""

    def __init__(self, cfg: Mapping[str, Any], envs: Envs, policy: Policy, segment_length: int) -> None:
        self._policy, self._length, self._notices = policy, segment_length, Notices()
        try:
            with changed_environment(without_display()):
                self._envs = make_drawing_envs(cfg, envs)
                self._envs.reset()
                picture(self._envs)
        except ConfigError as error:
            raise ConfigError(f"The browser teacher shows clips of the environment. {error}") from error

    def segments(self, count: int, env_step: int, seed: int) -> list[Segment]:
        """Of the policy as it explores at this step of the run."""
        cutter, made = SegmentCutter(self._length, (*COLUMNS, "picture")), list[Segment]()
        with self._playing(seed) as rollout:
            steps = self._steps(rollout, True, self._policy.exploration(env_step))
            while len(made) < count and not task.stopping:
                for rows in cutter.cut(next(steps)):
                    made.append(Segment(rows, self._clip(rows.pop("picture"))))
        return made

    def episode(self, most_steps: int, seed: int) -> bytes:
        """A clip of the policy at its best, to the end of an episode or for so many steps."""
        with self._playing(seed) as rollout:
            steps = islice(self._steps(rollout, False, {}), most_steps)
            pictures = [next(steps).picture[0, 0]]
            pictures += [step.picture[0, 0] for step in takewhile(lambda _: rollout.lengths[0], steps)]
        return self._clip(pictures)

    @contextmanager
    def _playing(self, seed: int) -> Iterator[Rollout]:
        self._envs.load_state_dict({"seed": seed})
        if statistics := task.wrapper_statistics():
            share_statistics(self._envs, statistics, self._notices)
        with changed_environment(without_display()), own_draws(self._policy, self._envs):
            yield Rollout(self._policy, self._envs)

    def _steps(self, rollout: Rollout, explore: bool, exploration: Mapping[str, float]) -> Iterator[Any]:
        """Fragments of one step, each with the picture from before it."""
        rollout.begin()
        while True:
            image = Image.fromarray(picture(self._envs))
            image.thumbnail((_LARGEST, _LARGEST), Image.Resampling.BOX)
            fragment = fragment_of([rollout.step(explore, exploration)], gamma=1)
            fragment["picture"] = np.asarray(image)[None, None]
            yield fragment

    def _clip(self, pictures: Sequence[np.ndarray]) -> bytes:
        first, *rest = map(Image.fromarray, pictures)
        each = max(round(1000 / frames_per_second(self._envs)), 11)  # browsers slow down a shorter picture
        durations = [*[each] * len(rest), each + _PAUSE]
        first.save(clip := BytesIO(), "WEBP", save_all=True, append_images=rest, duration=durations, loop=0, method=0)
        return clip.getvalue()
