"""Simple pictures of the bundled environments."""

from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from engine.errors import ConfigError

Colour = tuple[int, int, int]
EMPTY, FILLED, GOAL = (225, 228, 232), (55, 65, 81), (217, 98, 43)
_SIZE = 240


class Drawn(gym.Env):
    """An environment with `draw()`, which `render()` calls if it was built with render_mode="rgb_array"."""

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 5}  # type: ignore[misc]

    def __init__(self, render_mode: str | None = None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ConfigError(f"{type(self).__name__}'s only render_mode is rgb_array (got {render_mode!r}).")
        self.render_mode = render_mode

    def render(self) -> Any:
        return None if self.render_mode is None else self.draw()

    def draw(self) -> np.ndarray:
        raise NotImplementedError


def cells(*rows: Sequence[Colour]) -> np.ndarray:
    """A square for each colour."""
    side = max(2 * _SIZE // len(rows[0]), 3)
    picture = np.array(rows, np.uint8).repeat(side, 0).repeat(side, 1)
    picture[::side], picture[:, ::side] = 255, 255
    return picture


def dots(reach: float, *points: tuple[Sequence[float] | np.ndarray, Colour]) -> np.ndarray:
    """The square within `reach` of the origin. A point beyond it is drawn on its edge."""
    picture, across = np.full((_SIZE, _SIZE, 3), 255, np.uint8), np.linspace(-reach, reach, _SIZE)
    picture[_SIZE // 2], picture[:, _SIZE // 2] = EMPTY, EMPTY
    for place, colour in points:
        x, y = np.clip(place, -reach, reach)
        picture[np.hypot(across - x, across[::-1, None] - y) < reach / 15] = colour
    return picture
