"""Encoders: the one that `policy.model` asks for, and the sizes of the dense layers that follow it."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from engine.config.parts import Part
from engine.envs.masks import MASK
from engine.envs.spaces import leaf_spaces
from engine.errors import ConfigError
from engine.notices import log
from policies.extensible import is_own_key
from policies.networks.flattening import Encoder
from policies.networks.images import ImageEncoder, is_image, looks_like_image, shorter_side
from policies.networks.own_encoder import KEY, OwnEncoder
from policies.networks.settings import ENCODERS, HIDDEN_SIZES, ModelSettings

_FLAT = Part(type="flat")
_LARGE_SIDE = 64  # from here on, `auto` is `nature`


class PartsEncoder(Encoder):
    """A Dict or Tuple observation to [B, size], each array through an encoder of its own."""

    def __init__(self, encoders: Mapping[tuple[str, ...], Encoder]) -> None:
        super().__init__()
        self.paths, self.parts = list(encoders), nn.ModuleList(encoders.values())
        self.size = sum(encoder.size for encoder in encoders.values())

    def forward(self, obs: Any) -> Tensor:
        features = [part(reduce(getitem, path, obs)) for path, part in zip(self.paths, self.parts, strict=True)]
        return torch.cat(features, dim=1)


def encoder_and_sizes(
    space: Space, settings: ModelSettings, action_space: Space | None = None
) -> tuple[Encoder, tuple[int, ...]]:
    """An encoder, and the sizes of the dense layers that follow it."""
    all_images = not settings.has_own_encoder and _FLAT not in _parts(space, settings).values()
    usual_sizes = () if all_images else HIDDEN_SIZES
    sizes = usual_sizes if settings.hidden_sizes is None else settings.hidden_sizes
    has_layers = bool(sizes or settings.critic_sizes(()))
    norms_encoder = settings.normalizes_convolutions and has_convolutions(space, settings)
    for key in ("activation",) if norms_encoder else ("activation", "norm"):
        changed = getattr(settings, key) != type(settings).model_fields[key].default and not is_own_key(settings, key)
        if changed and not has_layers and key not in settings.read_elsewhere:
            raise ConfigError(
                f"policy.model.{key} is that of the dense layers, and this network has none. "
                "Unset it, or set policy.model.hidden_sizes."
            )
    name = settings.encoder_part.type
    if name not in ("auto", "flat") and not (settings.has_own_encoder or has_convolutions(space, settings)):
        raise ConfigError(
            f"{KEY}: {name} needs images, a Box with two to four axes and sides of {_smallest_side(name)} or more, "
            f"but the observations are {space}. Use auto or flat."
        )
    return make_encoder(space, settings, action_space), sizes


def make_encoder(space: Space, settings: ModelSettings, action_space: Space | None = None) -> Encoder:
    """The encoder that `policy.model` asks for: a module from observations in `space` to [B, encoder.size].

    A user's takes the whole observation. Built-in convolutions take each array that they fit; the rest is flat.
    """
    if settings.has_own_encoder:
        return OwnEncoder(settings.encoder_part, space, action_space)
    if not has_convolutions(space, settings):
        return ENCODERS.build(_FLAT, KEY, observation_space=space)
    parts = _parts(space, settings)
    encoders = {path: ENCODERS.build(parts[path], KEY, observation_space=leaf) for path, leaf in leaf_spaces(space)}
    for encoder in encoders.values() if settings.normalizes_convolutions and settings.norm == "layer" else ():
        if isinstance(encoder, ImageEncoder):
            encoder.add_layer_norms()
    return encoders[()] if () in encoders else PartsEncoder(encoders)


def has_convolutions(space: Space, settings: ModelSettings) -> bool:
    """Whether it has any of the built-in ones."""
    return not settings.has_own_encoder and any(part != _FLAT for part in _parts(space, settings).values())


def name_flattened_images(space: Space, settings: ModelSettings) -> None:
    """`auto` takes only bytes for pixels. Planes of flags or floats may be an image too, or may not."""
    for path, leaf in leaf_spaces(space) if settings.encoder == "auto" else ():
        if path != (MASK,) and looks_like_image(leaf) and not is_image(leaf):
            where = "".join(f"[{key!r}]" for key in path)
            log.warning(
                f"observation{where} has the shape {list(leaf.shape)} of an image, but is flattened, since it holds "
                f"{leaf.dtype} values that are not pixels from 0 to 255. For convolutions, make sure that it is a Box "
                "and set policy.model.encoder=a3c. To keep it flat, set policy.model.encoder=flat."
            )


def _parts(space: Space, settings: ModelSettings) -> dict[tuple[str, ...], Part]:
    """The built-in encoder of each array."""
    asked = settings.encoder_part
    return {path: _FLAT if path == (MASK,) else _part_for(leaf, asked) for path, leaf in leaf_spaces(space)}


def _part_for(space: Space, asked: Part) -> Part:
    if asked.type == "auto":
        return Part(type="nature" if shorter_side(space) >= _LARGE_SIDE else "a3c") if is_image(space) else _FLAT
    return asked if shorter_side(space) >= _smallest_side(asked.type) else _FLAT


def _smallest_side(name: str) -> int:
    return getattr(ENCODERS.find(name, KEY), "SMALLEST_SIDE", 0)
