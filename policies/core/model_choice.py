"""Which network a policy gets: one that is passed in, the one that `policy.model.type` names, or `make_model`'s."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from gymnasium.vector.utils import create_empty_array
from torch import nn

from engine.config.parts import Kind
from engine.config.schema import setting
from engine.data.columns import Columns
from engine.envs.spaces import SpaceReader
from engine.errors import ConfigError
from policies.core.unused import NETWORK_KEYS, refuse_unused
from policies.networks.encoders import name_flattened_images
from policies.networks.flattening import single_precision
from policies.networks.joint import distribution_for
from policies.networks.run_config import offered

if TYPE_CHECKING:
    from policies.core.built import BuiltPolicy

_KEY = "policy.model.type"
_GRADIENTS_ONLY = ("gradients", "local-gradients")
NETWORKS = Kind(
    "network",
    supplied=("cfg",),
    positional=("observation_space", "action_space"),
    members=(("forward", "state_dict"),),
    strict=False,
)


def choose_model(policy: BuiltPolicy, given: nn.Module | None) -> tuple[nn.Module, Any]:
    """The network, and the class of its action distribution, which `make_model` may give even for the user's own."""
    settings, hooks = policy.cfg.model, policy.hooks
    _check_batch_norm(policy)
    keys = [key for key in NETWORK_KEYS if key.removeprefix("model.") not in settings.read_elsewhere]
    keys += policy.cfg.head_keys
    if given is not None or settings.type is not None:
        refuse_unused(policy, keys, "has your own network, and not the built-in one")
        given = _configured_model(policy) if given is None else given
    made, consulted = policy.noting_cfg(hooks.make_model or (lambda policy: None))
    read = getattr(hooks.make_model, "reads_settings", keys if consulted else ())  # an unmarked one may read any
    refuse_unused(policy, [key for key in keys if key not in read], "has a make_model that does not read it")
    if given is None and made is not None:
        name_flattened_images(policy.observation_space, settings)
    built, kind = made if isinstance(made, tuple) else (made, hooks.action_distribution)
    return built if given is None else given, kind or distribution_for(policy.action_space)


def _check_batch_norm(policy: BuiltPolicy) -> None:
    recipe = setting(policy.runtime.cfg or {}, "recipe", None) or policy.recipe
    name = recipe.get("type") if isinstance(recipe, Mapping) else recipe
    if name in _GRADIENTS_ONLY and policy.cfg.model.built_in.norm == "batch":
        raise ConfigError(
            f"policy.model.norm=batch cannot work with the recipe {name}, whose collectors share gradients, and not "
            "running statistics. Use layer."
        )


@torch.no_grad()
def size_lazy_layers(policy: BuiltPolicy) -> None:
    model, space = policy.model, policy.observation_space
    if not _is_lazy(model):
        return
    blank = SpaceReader(space).batch(create_empty_array(space, 2))
    obs = single_precision(policy.on_device(Columns(obs=blank)))["obs"]
    policy.set_training(False)
    if not hasattr(model, "initial_state"):
        model(obs)
        getattr(model, "value", lambda obs: None)(obs)
    if _is_lazy(model):
        raise ConfigError(f"{type(model).__name__} has lazy layers that one call does not size. Give the sizes.")


def _is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, model.parameters()))


def _configured_model(policy: BuiltPolicy) -> nn.Module:
    settings = policy.cfg.model
    make = NETWORKS.find(settings.type, _KEY)
    if isinstance(make, nn.Module) or not callable(make):
        raise ConfigError(
            f"{_KEY} is called with (observation_space, action_space, **policy.model.kwargs), so give it a class or "
            f"a function, and not the object {settings.type}."
        )
    # A `cfg` that has a default, or that is among the kwargs, is the network's own.
    cfg = NETWORKS.keywords(make, "policy.model").parameters.get("cfg")
    needs_config = cfg is not None and cfg.default is cfg.empty and "cfg" not in settings.kwargs
    arguments = NETWORKS.arguments(make, settings.kwargs, "policy.model", offered() if needs_config else {})
    model = make(policy.observation_space, policy.action_space, **arguments)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{_KEY}: {settings.type} gave a {type(model).__name__}. Have it return a torch.nn.Module.")
    return model


def layers_with_modes(policy: object) -> list[str]:
    """The kinds of torch's layers in a policy's network that compute differently in training."""
    model = getattr(policy, "model", None)
    layers = model.modules() if isinstance(model, nn.Module) else ()
    names = {kind.__name__ for layer in layers if getattr(layer, "p", 1) for kind in type(layer).__mro__}
    return sorted(name for name in names if hasattr(nn, name) and ("Dropout" in name or "BatchNorm" in name))
