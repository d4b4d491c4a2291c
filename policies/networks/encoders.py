"""Encoders: the one that `policy.model` asks for, and the sizes of the dense layers that follow it."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from engine.envs.masks import MASK
from engine.envs.spaces import leaf_spaces
from engine.errors import ConfigError
from engine.notices import log
from policies.core.settings import HIDDEN_SIZES, ModelSettings
from policies.networks.flattening import FlatEncoder
from policies.networks.images import A3CEncoder, NatureEncoder, is_image, looks_like_image, shorter_side

_CONVOLUTIONS: dict[str, Any] = {"a3c": A3CEncoder, "nature": NatureEncoder}
_LARGE_SIDE = 64  # from here on, `auto` is `nature`


class PartsEncoder(nn.Module):
    """A Dict or Tuple observation to [B, size], each array through an encoder of its own."""

    def __init__(self, encoders: Mapping[tuple[str, ...], Any]) -> None:
        super().__init__()
        self.paths, self.parts = list(encoders), nn.ModuleList(encoders.values())
        self.size = sum(encoder.size for encoder in encoders.values())

    def forward(self, obs: Any) -> Tensor:
        features = [part(reduce(getitem, path, obs)) for path, part in zip(self.paths, self.parts, strict=True)]
        return torch.cat(features, dim=1)


def encoder_and_sizes(space: Space, settings: ModelSettings) -> tuple[Any, tuple[int, ...]]:
    """An encoder, which has a `size`, and the sizes of the dense layers that follow it."""
    kinds = _kinds(space, settings)
    usual_sizes = HIDDEN_SIZES if FlatEncoder in kinds.values() else ()
    sizes = usual_sizes if settings.hidden_sizes is None else settings.hidden_sizes
    changed = settings.activation != type(settings).model_fields["activation"].default
    if not sizes and changed and "activation" not in settings.read_elsewhere:
        raise ConfigError(
            "policy.model.activation is that of the dense layers, and this network has none. "
            "Unset it, or set policy.model.hidden_sizes."
        )
    if settings.encoder in _CONVOLUTIONS and not has_convolutions(space, settings):
        raise ConfigError(
            f"policy.model.encoder: {settings.encoder} needs images, a Box with two to four axes and sides of "
            f"{_CONVOLUTIONS[settings.encoder].SMALLEST_SIDE} or more, but the observations are {space}. "
            "Use auto or flat."
        )
    return make_encoder(space, settings), sizes


def make_encoder(space: Space, settings: ModelSettings) -> Any:
    """Convolutions for the parts that `settings.encoder` fits, and the rest flat."""
    if not has_convolutions(space, settings):
        return FlatEncoder(space)
    kinds = _kinds(space, settings)
    encoders = {path: kinds[path](leaf) for path, leaf in leaf_spaces(space)}
    return encoders[()] if () in encoders else PartsEncoder(encoders)


def has_convolutions(space: Space, settings: ModelSettings) -> bool:
    return set(_kinds(space, settings).values()) != {FlatEncoder}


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


def _kinds(space: Space, settings: ModelSettings) -> dict[tuple[str, ...], Any]:
    return {path: _kind(leaf, "flat" if path == (MASK,) else settings.encoder) for path, leaf in leaf_spaces(space)}


def _kind(space: Space, encoder: str) -> Any:
    if encoder == "auto" and is_image(space):
        return NatureEncoder if shorter_side(space) >= _LARGE_SIDE else A3CEncoder
    fits = encoder in _CONVOLUTIONS and shorter_side(space) >= _CONVOLUTIONS[encoder].SMALLEST_SIDE
    return _CONVOLUTIONS[encoder] if fits else FlatEncoder
