"""What a user's stages and their objects hold in Python, to see whether a resumed run holds the same."""

import inspect
import random
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

import numpy as np
import torch

from engine.compiler.user_code import is_users
from engine.runner.declaration import declaration_of
from engine.runner.pipeline import Pipeline, Slot
from policies import Policy, PolicyGroup

LAYERS = "layers"
_DEEPEST, _MOST_ITEMS = 5, 200


def own_stages(pipeline: Pipeline) -> list[Slot]:
    return [slot for _, slot in pipeline.walk() if _is_own(slot.middleware)]


def own_state(pipeline: Pipeline) -> dict[str, object]:
    """A comparable value for each variable, by a path such as `jitter.calls`."""
    things: dict[str, object] = {slot.name: slot.middleware for slot in own_stages(pipeline)}
    for _, slot in pipeline.walk():
        declaration = declaration_of(slot.middleware)
        for given in declaration.arguments.values() if declaration else ():
            for each in [given, *getattr(given, "__dict__", {}).get("models", {}).values()]:
                if _is_own(each) and not any(each is known for known in things.values()):
                    things[getattr(each, "__name__", type(each).__name__)] = each
    return {path: value for name, thing in things.items() for path, value in _values(name, thing, _DEEPEST)}


def unregistered(policy: Policy | PolicyGroup) -> dict[str, object]:
    """The layers and arrays that a user's modules hold in plain attributes, which torch neither trains nor saves."""
    found: dict[str, object] = {}
    for member in policy.values() if isinstance(policy, PolicyGroup) else [policy]:
        modules = list(member.model.modules()) if hasattr(member, "model") else []
        for module in filter(_is_own, modules):
            for name, value in vars(module).items():
                items = (
                    value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
                )
                path = f"{type(module).__name__}.{name}"
                if any(
                    isinstance(each, torch.nn.Module) and each not in modules and [*each.parameters()] for each in items
                ):
                    found[path] = LAYERS
                elif name not in vars(torch.nn.Identity()) and any(
                    isinstance(each, np.ndarray | torch.Tensor) for each in items
                ):
                    found[path] = list(_values(path, value, 1))
    return found


def _is_own(thing: object) -> bool:
    inner = _unwrapped(thing)
    return is_users(str((inner if inspect.isfunction(inner) else type(inner)).__module__))


def _unwrapped(thing: object) -> object:
    inner = thing.func if isinstance(thing, partial) else thing
    return inner.__self__ if inspect.ismethod(inner) else inner


def _values(path: str, thing: object, depth: int) -> Iterator[tuple[str, object]]:
    if thing is None or isinstance(thing, int | float | str | bytes | np.generic):
        yield path, repr(thing)
    elif isinstance(thing, np.ndarray | torch.Tensor):
        array = thing if isinstance(thing, np.ndarray) else thing.detach().cpu().double().numpy()
        yield path, zlib.crc32(array.tobytes()) if array.dtype != object else len(array)
    elif isinstance(thing, np.random.Generator):
        yield path, repr(thing.bit_generator.state)
    elif isinstance(thing, random.Random):
        yield path, thing.getstate()
    elif isinstance(thing, torch.Generator):
        yield from _values(path, thing.get_state(), depth)
    elif isinstance(thing, torch.nn.Module | torch.optim.Optimizer) and depth < _DEEPEST:
        yield from _values(path, thing.state_dict(), depth)
    elif isinstance(thing, Mapping | list | tuple | deque | set) and depth:
        items = [thing[key] for key in sorted(thing, key=repr)] if isinstance(thing, Mapping) else list(thing)
        inner = [] if isinstance(thing, set) else items[:_MOST_ITEMS]
        yield path, (len(items), [value for item in inner for _, value in _values(path, item, depth - 1)])
    elif _is_own(thing) and depth:
        for name, value in _variables(_unwrapped(thing)).items():
            if not name.startswith("__"):
                yield from _values(f"{path}.{name}", value, depth - 1)


def _variables(thing: object) -> Mapping[str, object]:
    if not inspect.isfunction(thing):
        return getattr(thing, "__dict__", {})
    variables = {}
    for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            variables[name] = cell.cell_contents
    return variables
