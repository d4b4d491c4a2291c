"""The user's own network, as `policy.model.type` names it."""

import inspect
from typing import Any

from torch import nn

from engine import imports
from engine.errors import ConfigError

_KEY = "policy.model.type"


def configured_model(policy: Any) -> nn.Module:
    settings = policy.cfg.model
    make = imports.resolve(settings.type, _KEY)
    call = f"{_KEY} is called with (observation_space, action_space, **policy.model.kwargs)"
    if isinstance(make, nn.Module) or not callable(make):
        raise ConfigError(f"{call}, so give it a class or a function, and not the object {settings.type}.")
    arguments = policy.observation_space, policy.action_space
    try:
        inspect.signature(make).bind(*arguments, **settings.kwargs)
    except TypeError as error:
        raise ConfigError(f"{call}, which {settings.type} cannot take: {error}. Change one of them.") from None
    model = make(*arguments, **settings.kwargs)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{_KEY}: {settings.type} gave a {type(model).__name__}. Have it return a torch.nn.Module.")
    return model
