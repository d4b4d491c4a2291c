"""Frame stacking: the latest observations along a new first axis, oldest first."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from engine.config.env_settings import FramePadding
from engine.data.columns import Columns, map_columns, put, select
from engine.envs.masks import MASK
from engine.envs.spaces import parts_of
from engine.envs.vector import Step
from engine.errors import ConfigError

NOT_STACKED = (MASK, "achieved_goal", "desired_goal")  # only the present value of these means anything


def stacked_space(space: spaces.Space, frames: int) -> spaces.Space:
    def repeated(bound: Any) -> np.ndarray:
        return np.stack([bound] * frames)

    def stack(part: Any) -> spaces.Space:
        if isinstance(part, spaces.Box):
            return spaces.Box(repeated(part.low), repeated(part.high), dtype=part.low.dtype.type)
        if isinstance(part, spaces.MultiBinary):
            return spaces.MultiBinary((frames, *part.shape))
        counts = part.n if isinstance(part, spaces.Discrete) else part.nvec
        return spaces.MultiDiscrete(repeated(counts), part.dtype, start=repeated(part.start))

    stacked = _map_space(stack, space)
    if stacked == space:
        raise ConfigError(f"env.frame_stack has nothing to stack in {space}: masks and goals never are. Unset it.")
    return stacked


def frame_space(stacked: spaces.Space) -> spaces.Space:
    """The space that `stacked_space` was given."""

    def unstack(part: Any) -> spaces.Space:
        if isinstance(part, spaces.Box):
            return spaces.Box(part.low[0, ...], part.high[0, ...], dtype=part.low.dtype.type)
        if isinstance(part, spaces.MultiBinary):
            return spaces.MultiBinary(part.shape[1] if len(part.shape) == 2 else part.shape[1:])
        if part.nvec.ndim == 1:
            return spaces.Discrete(part.nvec[0], start=part.start[0])
        return spaces.MultiDiscrete(part.nvec[0], part.dtype, start=part.start[0])

    return _map_space(unstack, stacked)


def first_frames(obs: Any, frames: int, padding: FramePadding = "first") -> Any:
    """The stacks that episodes begin with: a batch of first observations, each repeated or after zeros."""

    def padded(part: np.ndarray, _: np.ndarray) -> np.ndarray:
        stacks = part[:, None].repeat(frames, axis=1)
        if padding == "zeros":
            stacks[:, :-1] = 0
        return stacks

    return _map_parts(padded, obs, obs)


def next_frames(stacks: Any, obs: Any) -> Any:
    return _map_parts(lambda part, older: np.concatenate([older[:, 1:], part[:, None]], axis=1), obs, stacks)


def stacked_step(step: Step, stacks: Any, frames: int, padding: FramePadding = "first") -> Step:
    """`step` with stacks for observations, given those that were acted on."""
    obs = next_obs = next_frames(stacks, step.next_obs)
    if (starting := step.starting()).any():
        obs = map_columns(np.copy, next_obs)
        put(obs, starting, first_frames(select(step.obs, starting), frames, padding))
    return step._replace(obs=obs, next_obs=next_obs)


def stacked_tensor_step(
    outcome: Columns, stacks: Any, if_starting: Callable[[Tensor, Tensor], Tensor], padding: FramePadding = "first"
) -> Columns:
    """`stacked_step` for tensors. `if_starting` takes its first argument's rows for the episodes that start."""

    def following(part: Tensor, older: Tensor) -> Tensor:
        return torch.cat([older[:, 1:], part[:, None]], dim=1)

    def to_act_on(part: Tensor, stacked: Tensor) -> Tensor:
        if padding == "zeros":
            return if_starting(following(part, torch.zeros_like(stacked)), stacked)
        return if_starting(part[:, None].expand_as(stacked), stacked)

    next_obs = _map_parts(following, outcome["next_obs"], stacks)
    return Columns(outcome, next_obs=next_obs, obs=_map_parts(to_act_on, outcome["obs"], next_obs))


def _map_parts(function: Callable[[Any, Any], Any], obs: Any, other: Any) -> Any:
    if not isinstance(obs, dict):
        return function(obs, other)
    return Columns({k: v if k in NOT_STACKED else _map_parts(function, v, other[k]) for k, v in obs.items()})


def _map_space(function: Callable[[Any], spaces.Space], space: spaces.Space) -> spaces.Space:
    if (parts := parts_of(space)) is None:
        return function(space)
    parts = {name: part if name in NOT_STACKED else _map_space(function, part) for name, part in parts.items()}
    return spaces.Dict(parts) if isinstance(space, spaces.Dict) else spaces.Tuple(parts.values())
