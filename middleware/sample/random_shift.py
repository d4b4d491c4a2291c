"""Random shifts of images, the augmentation of DrQ (Kostrikov 2021) and RAD (Laskin 2020)."""

from collections.abc import Mapping, Sequence
from functools import partial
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
    row_count,
    stage,
    task,
    to_tensors,
)
from policies import Policy, image_axes

Path = tuple[str, ...]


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
    def __init__(self, axes: Mapping[Path, tuple[int, int]], pad: int, may_remember: bool) -> None:
        self._axes, self._pad, self._may_remember, self._rng = axes, pad, may_remember, task.rng("random shift")

    def __call__(self, ctx: Context) -> None:
        if ctx.train_data is None:
            return
        batch = to_tensors(ctx.train_data)
        count, remembers = row_count(batch["obs"]), self._may_remember and "state_in" in batch
        # A memory runs through all of an environment's rows, and on to next_obs, so it would take shifts for motion.
        group = batch.cut.cumsum(0).sub(batch.cut.long()).tolist() if remembers and "cut" in batch else range(count)
        offsets = self._draw(group)
        for name, own in {"obs": offsets, "next_obs": offsets if remembers else self._draw(group)}.items():
            batch[name] = map_paths(partial(self._shift, own), batch[name])
        ctx.train_data = make_batch(batch)

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]

    def _draw(self, group: Sequence[int]) -> dict[Path, np.ndarray]:
        """Each image's offsets. Rows of the same group share theirs."""
        return {path: self._rng.integers(2 * self._pad + 1, size=(len(group), 2))[group] for path in self._axes}

    def _shift(self, offsets: Mapping[Path, np.ndarray], path: Path, part: Tensor) -> Tensor:
        return shifted(part, self._axes[path], self._pad, offsets[path]) if path in offsets else part


@stage(roles=[Role.LEARNER], reads=["train_data"], writes=["train_data"], forbids=Mark.TRAINED_ON)
def random_shift(observation_space: Space, pad: Count = 4, policy: Policy | None = None) -> Middleware:
    """Move each image in `ctx.train_data` by up to `pad` pixels along each side, and fill the gap with its edge.

    `obs` and `next_obs` have draws of their own. The frames of a stack move together, as does all that a memory sees.
    Only `policy` can tell that a state is no memory, but the noise that it explores with.
    """
    axes = {path: found for path, leaf in leaf_spaces(observation_space) if (found := image_axes(leaf))}
    if not axes:
        raise ConfigError(f"random_shift finds no image in the observations, {observation_space}. Take it out.")
    return _RandomShift(axes, pad, getattr(policy, "recurrent", True))
