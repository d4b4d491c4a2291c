"""Asking a person: filming segments for the page, and holding training back when it runs ahead of the answers."""

from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

import numpy as np

from engine.envs.make import Envs
from engine.errors import ConfigError
from engine.notices import log
from engine.runner.task import task
from middleware.reward_models.preferences.camera import Camera
from middleware.reward_models.preferences.labels import Labels
from middleware.reward_models.preferences.segments import Segment
from middleware.reward_models.preferences.server import LabellingPage, Progress
from middleware.reward_models.settings import PreferenceSettings
from policies.core.contract import Policy

_SECONDS_BETWEEN_FILMS = 10  # of the latest behaviour, which take training's time
_SEGMENTS_A_FILM = 4


class Person:
    def __init__(
        self, cfg: Mapping[str, Any], envs: object, policy: Policy | None, settings: PreferenceSettings, port: int
    ) -> None:
        run = task.settings.run
        if not isinstance(envs, Envs) or run.learners > 1:
            raise ConfigError("The browser teacher is for one agent and one learner. Use a scripted or a function one.")
        if policy is None:
            raise ConfigError("The browser teacher films the policy. Pass make_reward_model policy=policy.")
        self._camera, self._settings, self._port = Camera(cfg, envs, policy, settings.segment_length), settings, port
        self.progress = Progress(run.name, settings.labels, run.env_steps)
        self._next_film = 0.0

    def open_page(self, labels: Labels, accuracy: Callable[[], float | None]) -> None:
        if labels.folder is None:
            raise ConfigError("The browser teacher keeps its labels in the run folder. Use task.start(cfg).")
        self._labels, self._page = labels, LabellingPage(labels, self.progress, accuracy, self._port)
        task.defer(self._page.close)
        log.warning(f"Compare clips at {self._page.link}")

    def warn_of_unanswered(self) -> None:
        if count := len(self._labels.unanswered()):
            log.warning(f"The run has ended with {count} pairs unanswered. Resume it with a higher run.env_steps.")

    def wait_for(self, answers: int, meanwhile: Callable[[], None]) -> None:
        """Until there are so many, or the run is told to stop."""
        if (missing := answers - len(self._labels.answers)) > 0:
            log.info(f"Training waits at step {self.progress.env_step:,} for {missing} more at {self._page.link}")
        self.progress.needed = answers
        while len(self._labels.answers) < answers and not task.stopping:
            self._labels.await_answer(0.2)
            meanwhile()
            self.show_latest()
        self.progress.needed = 0

    def film_segments(self, count: int, rng: np.random.Generator) -> list[Segment]:
        return self._camera.segments(count, self.progress.env_step, int(rng.integers(2**31)))

    def show_latest(self) -> None:
        if (step := self.progress.env_step) != self.progress.filmed_at and monotonic() >= self._next_film:
            self._page.latest_clip = self._camera.episode(_SEGMENTS_A_FILM * self._settings.segment_length, step)
            self.progress.filmed_at, self._next_film = step, monotonic() + _SECONDS_BETWEEN_FILMS
