"""Holding an environment against a model's spaces, and finding the preprocessing that lay between the two."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from gymnasium import Space, spaces

from engine import Envs, Task, make_envs
from engine.envs.atari import is_atari
from engine.envs.frames import NOT_STACKED
from engine.envs.masks import MASK, has_mask
from engine.envs.spaces import parts_of
from engine.errors import ConfigError
from policies.networks.flattening import holds_pixels
from treadle.importing.arguments import Settings
from treadle.importing.overrides import Overrides
from treadle.importing.report import Report
from treadle.importing.saved_spaces import SavedSpace
from treadle.importing.wrappers import atari_wrappers

_FIX = "Give the env.id, env.kwargs and env.wrappers that the model was trained with."

SavedParts = Mapping[str | None, SavedSpace]


@dataclass(frozen=True)
class Input:
    """One array of an observation."""

    saved: SavedSpace
    shape: tuple[int, ...]  # as Treadle's policy gets it
    places: np.ndarray  # laid out as the model's input: where each number is in Treadle's, once that is flat
    is_scaled: bool  # Treadle divides it by 255
    is_image: bool = False  # as Stable-Baselines3 sees it


Inputs = dict[str | None, Input]  # in the model's order


def fit_environment(
    observations: SavedParts, actions: SavedSpace, overrides: Overrides, report: Report
) -> tuple[Settings, Inputs]:
    """The settings that make the environment give what the model expects, and how the two lay that out."""
    settings: Settings = {"env.id": overrides.env_id}
    with Task().start({}):
        envs = _built(overrides, settings)
        if _lacks_atari_frames(envs, observations) and overrides.get("env.wrappers") is None:
            side = observations[None].shape[1]
            settings["env.wrappers"] = atari_wrappers({} if side == 84 else {"screen_size": side})
            report.notes.append("env.wrappers does what AtariWrapper does by default, since the model sees its frames.")
            envs = _built(overrides, settings)
        _check_actions(actions, envs.action_space)
        own = _own_parts(envs.own_observation_space, observations)
        if has_mask(envs.own_observation_space):
            raise ConfigError(
                f"Treadle would obey the observations' {MASK}, which the model does not. Rename that key."
            )
        settings |= without_masks(envs, report)
    asked = overrides.get("env.frame_stack")
    frames = asked if isinstance(asked, int) else _frames(own, observations)
    inputs = {key: _input(key, own[key], saved, frames) for key, saved in observations.items()}
    if frames > 1:
        # Gymnasium's wrapper makes a new axis and repeats the first frame, and VecFrameStack does neither.
        has_new_axis = any(
            len(each.shape) == len(each.saved.shape) > len(own[key].shape or ()) for key, each in inputs.items()
        )
        settings |= {"env.frame_stack": frames, "env.frame_padding": "first" if has_new_axis else "zeros"}
        like = "Gymnasium's FrameStackObservation" if has_new_axis else "VecFrameStack"
        report.notes.append(f"The model sees {frames} frames. Treadle stacks them as {like} does, so `act` takes one.")
    for key, each in inputs.items():
        if not _has_same_bounds(own[key], each):
            problem = f"The model's observations{_named(key)} have other bounds than those of {overrides.env_id}."
            if frames > 1 and asked is None:  # so the sizes are a multiple by chance
                raise ConfigError(f"{problem} They are also {frames} times as large. {_FIX}")
            report.warnings.append(f"{problem} If a wrapper changed them in training, add it to env.wrappers.")
    return settings, inputs


def without_masks(envs: Envs, report: Report) -> Settings:
    """Treadle obeys the action masks that an environment offers, and Stable-Baselines3 does not."""
    if has_mask(envs.own_observation_space) or not has_mask(envs.observation_space):
        return {}
    report.notes.append("The environment's action masks are ignored, as in the original.")
    return {"env.mask_from_info": False}


def _built(overrides: Overrides, settings: Settings) -> Envs:
    return make_envs(overrides.one_environment(settings), evaluation=True)


def _lacks_atari_frames(envs: Envs, observations: SavedParts) -> bool:
    saved, shape = observations.get(None), envs.own_observation_space.shape or ()
    is_screen = is_atari(envs.example) and shape[1:] == (160, 3)
    return (
        is_screen
        and saved is not None
        and saved.holds_bytes
        and len(saved.shape) == 3
        and saved.shape[1] == saved.shape[2]
    )


def _check_actions(saved: SavedSpace, space: Space) -> None:
    if not saved.has_form_of(SavedSpace.like(space)) or np.any(getattr(space, "start", 0)):
        raise ConfigError(f"The model's actions are {saved}, but the environment takes {space}. {_FIX}")
    if isinstance(space, spaces.Box) and saved.bounds and not saved.has_bounds(space.low, space.high):
        low, high = (each.tolist() for each in saved.bounds)
        raise ConfigError(
            f"The model's actions lie between {low} and {high}, but the environment takes {space}. {_FIX} "
            "Gymnasium's RescaleAction changes the bounds."
        )


def _own_parts(space: Space, observations: SavedParts) -> dict[str | None, Space]:
    parts = parts_of(space) if isinstance(space, spaces.Dict) else None
    own: dict[str | None, Space] = {None: space} if parts is None else dict(parts.items())
    if own.keys() != observations.keys():
        saved = ", ".join(f"{each}{_named(key)}" for key, each in observations.items())
        raise ConfigError(f"The model's observations are {saved}, but the environment gives {space}. {_FIX}")
    return own


def _frames(own: Mapping[str | None, Space], observations: SavedParts) -> int:
    sizes = [(math.prod(saved.shape), math.prod(own[key].shape or ())) for key, saved in observations.items()]
    return max(max(saved // max(size, 1), 1) for saved, size in sizes)


def _input(key: str | None, space: Space, saved: SavedSpace, frames: int) -> Input:
    own, depth = SavedSpace.like(space), 1 if key in NOT_STACKED else frames
    if own.counts:
        if own.has_form_of(saved) and depth == 1 and not np.any(getattr(space, "start", 0)):
            return Input(saved, (sum(own.counts),), np.arange(sum(own.counts)), False)
    elif (own.kind, own.holds_bytes) == (saved.kind, saved.holds_bytes):
        shape = own.shape if depth == 1 else (depth, *own.shape)
        places = np.arange(math.prod(shape)).reshape(shape)
        for layout in _layouts(places, own, depth):
            if layout.shape == saved.shape:
                return Input(saved, shape, layout, holds_pixels(space), own.holds_pixels and layout.ndim == 3)
    stack = f", stacked {depth} deep" if depth > 1 else ""
    raise ConfigError(
        f"The model's observations{_named(key)} are {saved}, but the environment's are {own}{stack}. {_FIX}"
    )


def _layouts(places: np.ndarray, own: SavedSpace, depth: int) -> list[np.ndarray]:
    """What VecFrameStack and VecTransposeImage can make of Treadle's observation, the usual first."""
    layouts = [places]
    if depth > 1 and own.shape:
        is_image = own.holds_pixels and len(own.shape) == 3
        axes = (0, -1) if is_image and _has_channels_first(own.shape) else (-1, 0)
        layouts += [np.concatenate(list(places), axis) for axis in axes]
    turned = [each.transpose(2, 0, 1) for each in layouts if each.ndim == 3 and not _has_channels_first(each.shape)]
    return [*turned, *layouts] if own.holds_pixels else layouts


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    return shape[0] == min(shape)


def _has_same_bounds(space: Space, given: Input) -> bool:
    if not isinstance(space, spaces.Box):
        return True
    stacked = [np.broadcast_to(bound, given.shape).ravel()[given.places] for bound in (space.low, space.high)]
    # VecFrameStack repeats each bound in place, and so saves them in another order than that of its frames.
    repeated = [np.repeat(bound, given.places.size // bound.size) for bound in (space.low, space.high)]
    return given.saved.has_bounds(*stacked) or given.saved.has_bounds(*repeated)


def _named(key: str | None) -> str:
    return "" if key is None else f" under '{key}'"
