"""From recorded arrays to columns of a space's own shapes and dtypes. A misfit is named by its key and row."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from gymnasium import Space, spaces

from engine.data.columns import Columns
from engine.envs.masks import MASK, has_mask, mask_size
from engine.envs.spaces import as_policy_actions, parts_of
from engine.errors import ConfigError

_ROUNDING = 1e-6  # how far past a bound, as a share of it, saving in another precision can put a value
_STATE_BOUNDS = "If the data is right, give wider bounds in data.{}_space"


class Fitter:
    """`place` says where a row is, for messages."""

    def __init__(self, source: str, place: Callable[[int], str] = "row {}".format) -> None:
        self.source, self._place = source, place

    def refuse(self, problem: str) -> NoReturn:
        raise ConfigError(f"In the dataset {self.source}: {problem}.")

    def numbers(self, key: str, values: Any) -> np.ndarray:
        """Rows of finite numbers."""
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf" or not values.ndim:
            self.refuse(f"`{key}` should be an array of numbers, with one entry for each row")
        if values.dtype.kind == "f":
            self._refuse_where(~np.isfinite(values), key, values, "which is not finite")
        return values

    def rewards(self, key: str, values: Any) -> np.ndarray:
        return self._cast(key, self._shaped(key, values, (), "one number"), np.float32)

    def flags(self, key: str, values: Any) -> np.ndarray:
        values = self._shaped(key, values, (), "one flag")
        self._refuse_where((values != 0) & (values != 1), key, values, "but should be 0 or 1")
        return values.astype(bool)

    def observations(self, key: str, values: Any, space: Space, exempt: np.ndarray | None = None) -> Any:
        """`exempt` rows may lie outside the space, as an episode's last observation may."""
        return self._values(key, values, space, "observation", exempt)

    def actions(self, key: str, values: Any, space: Space) -> np.ndarray:
        """As a policy gives them: a Dict or Tuple is one flat vector."""
        return as_policy_actions(space, self._values(key, values, space, "action", None))

    def check_masks(self, rows: Columns, observation_space: Space, action_space: Any) -> None:
        """A policy gives a masked action no probability, so it could never fit one."""
        if not has_mask(observation_space):
            return
        mask = rows.obs[MASK].reshape(len(rows.action), -1)
        if mask.shape[1] == mask_size(action_space):
            sizes = np.ravel(action_space.n if isinstance(action_space, spaces.Discrete) else action_space.nvec)
            entries = (rows.action - action_space.start).reshape(len(mask), -1) + np.cumsum(sizes) - sizes
            forbidden = np.take_along_axis(mask, entries, axis=1) == 0
            self._refuse_where(forbidden.reshape(rows.action.shape), "actions", rows.action, f"which {MASK} forbids")

    def _values(self, key: str, values: Any, space: Any, kind: str, exempt: np.ndarray | None) -> Any:
        if (parts := parts_of(space)) is not None:
            if not isinstance(values, dict) or parts.keys() - values.keys():
                self.refuse(f"`{key}` should have the parts {', '.join(parts)}, as its space is {space}")
            return Columns({n: self._values(f"{key}/{n}", values[n], part, kind, exempt) for n, part in parts.items()})
        values = self._shaped(key, values, space.shape, f"the shape {list(space.shape)} of {space}")
        if space.dtype.kind != "f" and values.dtype.kind == "f":
            self._refuse_where(values != np.rint(values), key, values, f"but {space} holds whole numbers")
        low, high = _bounds(space)
        slack = _ROUNDING if space.dtype.kind == "f" else 0
        outside = (values < low - slack * np.abs(low)) | (values > high + slack * np.abs(high))
        if exempt is not None:
            outside[exempt] = False
        advice = f". {_STATE_BOUNDS.format(kind)}" if isinstance(space, spaces.Box) and "/" not in key else ""
        self._refuse_where(outside, key, values, f"which is outside {space}{advice}")
        return self._cast(key, values.clip(low, high) if slack and kind == "action" else values, space.dtype)

    def _shaped(self, key: str, values: Any, shape: tuple[int, ...], wanted: str) -> np.ndarray:
        """Axes of length 1 may come and go, as with rewards of [N, 1]."""
        values = self.numbers(key, values)
        if [n for n in values.shape[1:] if n != 1] != [n for n in shape if n != 1]:
            found = list(values.shape[1:])
            self.refuse(f"`{key}` has the shape {found} from {self._place(0)} on, but each row needs {wanted}")
        return values.reshape(len(values), *shape)

    def _cast(self, key: str, values: np.ndarray, dtype: Any) -> np.ndarray:
        with np.errstate(over="ignore"):
            cast = np.ascontiguousarray(values, dtype)
        if cast.dtype.kind == "f" and cast.dtype != values.dtype:
            self._refuse_where(np.isinf(cast), key, values, f"which is too large for {cast.dtype}")
        return cast

    def _refuse_where(self, wrong: np.ndarray, key: str, values: np.ndarray, why: str) -> None:
        if wrong.any():
            first = int(wrong.argmax())
            row = first // math.prod(wrong.shape[1:])
            self.refuse(f"`{key}` has {values.flat[first]:g} at {self._place(row)}, {why}")


def _bounds(space: Any) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return (space.low, space.high) if space.dtype.kind == "f" else (space.low + 0.0, space.high + 0.0)
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    return space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
