"""Random shifts of images, the augmentation of DrQ (Kostrikov 2021) and RAD (Laskin 2020)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from engine import (
    ConfigError,
    Context,
    Count,
    Mark,
    Middleware,
    Role,
    leaf_spaces,
    make_batch,
    map_paths,
    stage,
    task,
    to_tensors,
)
from policies import image_axes


def shifted(images: Tensor, axes: tuple[int, int], pad: int, offsets: np.ndarray) -> Tensor:
    """Repeat the edges `pad` times, and crop row i back to size from `offsets[i]`, which is in [0, 2 * pad]."""
    padded = images
    for axis in axes:
        first, last = padded.narrow(axis, 0, 1), padded.narrow(axis, -1, 1)
        padded = torch.cat([*[first] * pad, padded, *[last] * pad], axis)
    (down, across), (height, width) = axes, (images.shape[axis] for axis in axes)
    rows = zip(padded, offsets.tolist(), strict=True)
    return torch.stack([row.narrow(down, top, height).narrow(across, left, width) for row, (top, left) in rows])


class _RandomShift:
    def __init__(self, axes: Mapping[tuple[str, ...], tuple[int, int]], pad: int) -> None:
        self._axes, self._pad, self._rng = axes, pad, task.rng("random shift")

    def __call__(self, ctx: Context) -> None:
        if ctx.train_data is None:
            return
        batch = to_tensors(ctx.train_data)
        for name in ("obs", "next_obs"):
            batch[name] = map_paths(self._shift, batch[name])
        ctx.train_data = make_batch(batch)

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]

    def _shift(self, path: tuple[str, ...], part: Tensor) -> Tensor:
        if path not in self._axes:
            return part
        return shifted(part, self._axes[path], self._pad, self._rng.integers(2 * self._pad + 1, size=(len(part), 2)))


@stage(roles=[Role.LEARNER], reads=["train_data"], writes=["train_data"], forbids=Mark.TRAINED_ON)
def random_shift(observation_space: Space, pad: Count = 4) -> Middleware:
    """Move each image in `ctx.train_data` by up to `pad` pixels along each side, and fill the gap with its edge.

    `obs` and `next_obs` have draws of their own. All the frames of a stack, and the steps of a sequence, move together.
    """
    axes = {path: found for path, leaf in leaf_spaces(observation_space) if (found := image_axes(leaf))}
    if not axes:
        raise ConfigError(f"random_shift finds no image in the observations, {observation_space}. Take it out.")
    return _RandomShift(axes, pad)
