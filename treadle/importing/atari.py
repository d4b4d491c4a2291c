"""Atari as agents from Stable-Baselines3 know it. Gymnasium's own wrapper gives other greys, and never presses FIRE."""

from importlib import import_module
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from engine.errors import ConfigError

_NOOP, _FIRE, _AFTER_FIRE = 0, 1, 2

Info = dict[str, Any]
Step = tuple[np.ndarray, SupportsFloat, bool, bool, Info]


class AtariFrames(gym.Wrapper):
    """The frames and episodes of Stable-Baselines3's AtariWrapper. The rewards are the game's own.

    A game starts with up to `noop_max` idle frames, and each life with FIRE if the game has that. An action is held
    for `frame_skip` frames. The observation is the brighter of the last two, grey, as [screen_size, screen_size, 1].
    """

    def __init__(
        self,
        env: gym.Env,
        noop_max: int = 30,
        frame_skip: int = 4,
        screen_size: int = 84,
        terminal_on_life_loss: bool = True,
    ) -> None:
        super().__init__(env)
        try:
            cv2 = import_module("cv2")
        except ImportError:
            raise ConfigError("Atari's frames need OpenCV. Run: pip install opencv-python-headless") from None
        if frame_skip < 1 or noop_max < 0:
            raise ConfigError("frame_skip should be 1 or more, and noop_max 0 or more.")
        self.terminal_on_life_loss = terminal_on_life_loss  # evaluation turns off an attribute of this name
        self.observation_space = spaces.Box(0, 255, (screen_size, screen_size, 1), np.uint8)
        self._cv2, self._noop_max, self._skip, self._size = cv2, noop_max, frame_skip, screen_size
        self._first_actions = (_FIRE, _AFTER_FIRE) if "FIRE" in env.get_wrapper_attr("get_action_meanings")() else ()
        self._ale, self._lives, self._between_lives = env.get_wrapper_attr("ale"), 0, False

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        goes_on, self._between_lives = self._between_lives and seed is None, False
        if goes_on:
            screen, _, terminated, truncated, info = self._held(_NOOP)
            goes_on = not (terminated or truncated)
        if not goes_on:
            screen, info = self._new_game(seed, options)
        for action in self._first_actions:
            screen, _, terminated, truncated, info = self._held(action)
            if terminated or truncated:
                screen, info = self._new_game(None, options)
        self._lives = self._ale.lives()
        return self._shrunk(screen), info

    def step(self, action: int) -> Step:
        screen, reward, terminated, truncated, info = self._held(action)
        lost_life = 0 < self._ale.lives() < self._lives and not (terminated or truncated)
        if lost_life and self.terminal_on_life_loss:
            terminated = self._between_lives = True
        elif lost_life:  # in a whole game too, or an agent that never had to serve would wait for ever
            for each in (_NOOP, *self._first_actions):
                if not (terminated or truncated):
                    screen, more, terminated, truncated, info = self._held(each)
                    reward += more
        self._lives = self._ale.lives()
        return self._shrunk(screen), reward, terminated, truncated, info

    def _new_game(self, seed: int | None, options: Info | None) -> tuple[np.ndarray, Info]:
        screen, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(1, self._noop_max + 1) if self._noop_max else 0):
            screen, _, terminated, truncated, info = self.env.step(_NOOP)
            if terminated or truncated:
                screen, info = self.env.reset(options=options)
        return screen, info

    def _held(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        screens, total = [], 0.0
        for _ in range(self._skip):
            screen, reward, terminated, truncated, info = self.env.step(action)
            screens.append(screen)
            total += float(reward)
            if terminated or truncated:
                break
        return np.max(screens[-2:], axis=0), total, terminated, truncated, info

    def _shrunk(self, screen: np.ndarray) -> np.ndarray:
        grey = self._cv2.cvtColor(screen, self._cv2.COLOR_RGB2GRAY)
        return self._cv2.resize(grey, (self._size, self._size), interpolation=self._cv2.INTER_AREA)[:, :, None]
