"""What an environment and its wrappers carry from one episode to the next: running statistics, and generators."""

import random
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from engine.envs.layers import WRAPPERS

Moments = dict[str, Any]  # `mean`, `var` and `count`, as Gymnasium's RunningMeanStd has them
_MOMENTS = ("mean", "var", "count")
_OF_REWARDS = "return_rms"
_RUNNING_RETURNS = ("discounted_reward", "accumulated_reward")  # NormalizeReward's, which outlast a time limit
_STICKY_ACTION = "last_action"  # MinAtar's, which the first step of the next episode may repeat
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def holds_moments(value: object) -> bool:
    return all(name in getattr(value, "__dict__", ()) for name in _MOMENTS)


def normalisers(chain: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each wrapper that keeps running moments of what the policy sees, with the object that holds them."""
    return [
        (layer, value)
        for layer in chain
        if isinstance(layer, WRAPPERS)
        for name, value in [("", layer), *vars(layer).items()]
        if name not in (_OF_REWARDS, "env") and holds_moments(value)
    ]


def moments_in(chain: Sequence[Any]) -> list[Moments]:
    return [{name: np.array(vars(holder)[name]) for name in _MOMENTS} for _, holder in normalisers(chain)]


def pooled(each: Sequence[Moments]) -> Moments:
    """The moments of all that several environments have seen."""
    mean, var, count = (np.array([one[name] for one in each], np.float64) for name in _MOMENTS)
    shares = (count if count.all() else np.ones_like(count)).reshape(count.shape + (1,) * (mean.ndim - count.ndim))
    shares = shares / shares.sum(axis=0)
    centre = (shares * mean).sum(axis=0)
    moments = {"mean": centre, "var": (shares * (var + (mean - centre) ** 2)).sum(axis=0), "count": count.sum(axis=0)}
    return {name: np.asarray(value, each[0][name].dtype) for name, value in moments.items()}


def moments_fit(chain: Sequence[Any], moments: Sequence[Moments]) -> bool:
    """A wrapper that has seen nothing yet may hold one number in place of an array."""
    own = moments_in(chain)
    return len(own) == len(moments) and all(
        mine["mean"].shape in ((), tuple(given["mean"].shape)) for mine, given in zip(own, moments, strict=True)
    )


def freeze_moments(chain: Sequence[Any], moments: Sequence[Moments]) -> None:
    """Give the normalisers these moments. Those with Gymnasium's switch also stop updating them."""
    for (layer, holder), given in zip(normalisers(chain), moments, strict=True):
        vars(holder).update({name: np.array(given[name])[()] for name in _MOMENTS})
        if hasattr(layer, "update_running_mean"):
            layer.update_running_mean = False


class Carried:
    """Saves and restores that state, by each layer's class and the attribute's name."""

    def __init__(self, chain: Sequence[Any]) -> None:
        self._places: dict[str, tuple[Any, str]] = {}
        own = [(layer, name) for layer in chain for name in _carried_by(layer)]
        for holder, name in [*own, *_in_simulators(chain[0])]:
            owner = f"{type(holder).__name__}.{name}"  # and not its depth, which Treadle's own wrappers change
            taken = sum(key.partition("#")[0] == owner for key in self._places)
            self._places[f"{owner}#{taken}"] = holder, name

    def state(self) -> dict[str, Any]:
        return {key: _state_of(getattr(*place)) for key, place in self._places.items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        for key in self._places.keys() & state.keys():
            _restore(*self._places[key], state[key])


def _carried_by(layer: Any) -> list[str]:
    attributes = dict(getattr(layer, "__dict__", {}))
    if isinstance(attributes.get("_np_random"), np.random.Generator):
        del attributes["_np_random"]  # the usual one, which is saved apart
    if isinstance(layer, gym.Env) and type(layer).np_random not in (gym.Env.np_random, gym.Wrapper.np_random):
        attributes["np_random"] = getattr(layer, "np_random", None)  # as Shimmy's, which is the simulator's own
    names = [name for name, value in attributes.items() if _is_generator(value)]
    if isinstance(layer, WRAPPERS):
        names += [name for name, value in attributes.items() if name != "env" and holds_moments(value)]
        names += [name for name in _RUNNING_RETURNS if name in attributes and _OF_REWARDS in attributes]
        names += _MOMENTS if holds_moments(layer) else ()
    return names


def _in_simulators(env: Any) -> Iterator[tuple[Any, str]]:
    """An environment is often a thin shell round a game that has its own generator."""
    for simulator in getattr(env, "__dict__", {}).values():
        if isinstance(simulator, gym.Space | type | ModuleType):
            continue
        attributes = getattr(simulator, "__dict__", {})
        if names := [name for name, value in attributes.items() if _is_generator(value)]:
            names += [_STICKY_ACTION] if isinstance(attributes.get(_STICKY_ACTION), int) else []
        yield from ((simulator, name) for name in names)


def _is_generator(value: object) -> bool:
    return isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)


def _state_of(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, random.Random):
        return value.getstate()
    return deepcopy({name: vars(value)[name] for name in _MOMENTS} if holds_moments(value) else value)


def _restore(layer: Any, name: str, state: Any) -> None:
    value = getattr(layer, name)
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, np.random.RandomState):
        value.set_state(state)
    elif isinstance(value, random.Random):
        value.setstate(state)
    elif holds_moments(value):
        vars(value).update(deepcopy(state))
    else:
        setattr(layer, name, deepcopy(state))
