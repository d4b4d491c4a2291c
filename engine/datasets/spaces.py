"""A dataset's spaces: stated in the config, inferred from its arrays, or compared with an environment's."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from engine.config.data_settings import SpaceSettings
from engine.envs.spaces import are_same, leaf_spaces
from engine.errors import ConfigError
from engine.notices import log

_MOST_CHOICES = 10_000  # more distinct whole numbers than this are taken for quantities


def stated_space(settings: SpaceSettings, values: Any, key: str) -> Space:
    """`key` is the setting's."""
    if isinstance(values, dict):
        raise ConfigError(f"{key} describes one array, but the dataset has the parts {', '.join(values)}. Unset it.")
    if isinstance(settings.n, int):
        return spaces.Discrete(settings.n)
    if settings.n is not None:
        return spaces.MultiDiscrete(settings.n)
    shape, dtype = values.shape[1:] or (1,), np.uint8 if values.dtype == np.uint8 else np.float32
    try:
        low, high = (np.broadcast_to(np.array(each, dtype), shape) for each in (settings.low, settings.high))
        return spaces.Box(low, high, dtype=dtype)
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"{key}: these are no bounds for rows of shape {list(shape)} ({error}).") from None


def inferred_observation_space(values: np.ndarray) -> Space:
    """Pixels if they are bytes, states if each is one integer, and otherwise unbounded numbers."""
    if values.dtype == np.uint8 and values.ndim > 1:
        return spaces.Box(0, 255, values.shape[1:], np.uint8)
    if values.dtype.kind in "iu" and values.ndim == 1 and (choices := _choices(values)) is not None:
        return choices
    return spaces.Box(-np.inf, np.inf, values.shape[1:] or (1,), np.float32)


def inferred_action_space(values: np.ndarray) -> Space:
    """Choices if they are whole numbers, and otherwise the range that they cover."""
    space = _choices(values)
    if space is None:
        rows = values.reshape(len(values), *values.shape[1:] or (1,)).astype(np.float32)
        space = spaces.Box(rows.min(axis=0), rows.max(axis=0))
    log.warning(f"Going by the data, the actions are {space}. If not, set env.id or data.action_space.")
    return space


def _choices(values: np.ndarray) -> Space | None:
    first, last = np.minimum(values.min(axis=0) + 0.0, 0), values.max(axis=0) + 0.0
    if (values != np.rint(values)).any() or np.max(last - first) >= _MOST_CHOICES:
        return None
    if first.size == 1:
        return spaces.Discrete(int((last - first).item()) + 1, start=int(first.item()))
    return spaces.MultiDiscrete((last - first + 1).astype(np.int64), start=first.astype(np.int64))


def are_alike(one: Space, other: Space) -> bool:
    """Whether they are the same but for the bounds and precision of their Boxes."""
    own, others = dict(leaf_spaces(one)), dict(leaf_spaces(other))
    return own.keys() == others.keys() and all(_leaves_are_alike(leaf, others[path]) for path, leaf in own.items())


def _leaves_are_alike(one: Space, other: Space) -> bool:
    if isinstance(one, spaces.Box) and isinstance(other, spaces.Box):
        return one.shape == other.shape and (one.dtype == np.uint8) == (other.dtype == np.uint8)
    return are_same(one, other)


def check_alike(name: str, own: Space, environments: Space, whose: str) -> None:
    if not are_alike(own, environments):
        raise ConfigError(
            f"{whose} {name} is {own}, but the environment's is {environments}. "
            "Check env.id, env.kwargs, env.wrappers and env.frame_stack."
        )
