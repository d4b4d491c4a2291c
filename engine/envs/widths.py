"""What an environment's spaces, and its copies, mean for memory."""

from collections.abc import Callable
from math import prod
from typing import TypeVar

import numpy as np
import psutil
from gymnasium import spaces

from engine.config.sizes import Widths
from engine.data.memory import gigabytes, memory_limit
from engine.envs.spaces import leaf_spaces
from engine.errors import ConfigError
from engine.replay.frames import deepest_stack

Env = TypeVar("Env")
_MEASURED_EVERY = 64  # copies


def widths_of(observation_space: spaces.Space, action_space: spaces.Space) -> Widths:
    parts = [leaf for _, leaf in leaf_spaces(observation_space)]
    return Widths(
        frame_bytes=sum(map(_bytes, parts)),
        stored_bytes=sum(_bytes(part) // deepest_stack(part.shape, _bytes(part)) for part in parts),
        inputs=max(sum(_width(part) for part in parts if len(part.shape) < 2), 1),  # the others may be images
        outputs=sum(_width(leaf) for _, leaf in leaf_spaces(action_space)),
    )


def built_within_memory(factory: Callable[[], Env], count: int) -> list[Env]:
    """Only building some shows what an environment takes."""
    process, envs = psutil.Process(), []
    start = 0
    for built in range(count):
        if built == _MEASURED_EVERY:  # the first may fill caches that all share
            start = process.memory_info().rss
        elif built and built % _MEASURED_EVERY == 0:
            needed = (process.memory_info().rss - start) * count // (built - _MEASURED_EVERY)
            if needed > (limit := memory_limit()):
                raise ConfigError(
                    f"{count + 1:,} environments would take about {gigabytes(needed)}, and this machine has "
                    f"{gigabytes(limit)} of memory. Lower env.num_envs or eval.num_envs."
                )
        envs.append(factory())
    return envs


def _bytes(part: spaces.Space) -> int:
    return prod(part.shape or ()) * min(np.dtype(part.dtype).itemsize, 4)


def _width(space: spaces.Space) -> int:
    """In a network, where a category is one-hot."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return int(np.sum(space.n if isinstance(space, spaces.Discrete) else space.nvec))
    return prod(space.shape or ())
