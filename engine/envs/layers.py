"""Looking through an environment's wrappers, whoever put them there. No torch, as in `checks`."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorWrapper

WRAPPERS = (gym.Wrapper, VectorWrapper)


def layers_of(env: Any) -> list[Any]:
    """The bare environment, and then its wrappers from the innermost out."""
    return [*layers_of(env.env), env] if isinstance(env, WRAPPERS) else [env]


def members_of(env: Any) -> list[gym.Env]:
    """The list in which a SyncVectorEnv keeps its environments. Other kinds have none in this process."""
    bare = layers_of(env)[0]
    return bare.envs if isinstance(bare, SyncVectorEnv) else []


def chains_of(env: Any) -> list[list[Any]]:
    """For each environment that can be reached, the layers that its steps pass through."""
    own = layers_of(env)
    return [[*layers_of(member), *own] for member in members_of(env)] or [own]


def relinked(env: Any, change: Callable[[Any], Any]) -> Any:
    """`env`, with what `change` gives for each wrapper in that wrapper's place."""
    if not isinstance(env, WRAPPERS):
        return env
    env.env = relinked(env.env, change)
    return change(env)


def time_limit(env: Any) -> int | None:
    """The most steps that an episode can have, if the environment says."""
    chain = chains_of(env)[0]
    limits = [layer._max_episode_steps for layer in chain if isinstance(layer, gym.wrappers.TimeLimit)]
    stated = [getattr(each, "max_episode_steps", None) for each in (chain[0], getattr(chain[0], "spec", None))]
    return min((limit for limit in limits or stated if isinstance(limit, int) and limit > 0), default=None)
