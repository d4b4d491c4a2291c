"""Atari is trained on single lives and clipped rewards, and measured by the scores of whole games."""

import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from gymnasium.vector import VectorEnv

from engine.envs.layers import chains_of, members_of, relinked

ENVPOOL_OPTIONS = ("episodic_life", "reward_clip")
_ALE_OPTIONS = ("episodic_life", "life_loss_info", "reward_clipping")
_LIFE_OPTION = "terminal_on_life_loss"
_replacing = threading.RLock()


def is_atari(env: Any) -> bool:
    bare = chains_of(env)[0][0]
    return hasattr(bare, "ale") or getattr(bare, "plays_atari", False)


def ends_at_lost_life(layer: Any) -> bool:
    """Stable-Baselines3, CleanRL and DI-engine each have a wrapper of that name."""
    return type(layer).__name__.startswith("EpisodicLife") or bool(vars(layer).get(_LIFE_OPTION))


def is_ale_vector(env: Any) -> bool:
    return isinstance(env, VectorEnv) and hasattr(env.unwrapped, "ale")


def with_whole_games(env: Any) -> Any:
    """`env` without the wrappers, or their option, that end an episode at a lost life."""

    def whole(layer: Any) -> Any:
        if _LIFE_OPTION in vars(layer):
            setattr(layer, _LIFE_OPTION, False)
        return layer.env if ends_at_lost_life(layer) else layer

    members = members_of(env)
    members[:] = map(with_whole_games, members)
    return relinked(env, whole)


def built_for_scores(factory: Callable[[], Any], chosen: Collection[str]) -> Any:
    """What `factory` builds, with the training options of ALE's vector environment off, but for those `chosen`."""
    if "ale_py" not in sys.modules:
        env = factory()
        if not is_ale_vector(env):
            return env
        env.close()  # the factory has only now imported ALE
    with _ale_options_off([name for name in _ALE_OPTIONS if name not in chosen]):
        return factory()


@contextmanager
def _ale_options_off(names: list[str]) -> Iterator[None]:
    """The options are fixed in C++ as the environment is built, often deep in the user's own function."""
    ale: Any = sys.modules.get("ale_py")
    if not hasattr(ale, "ALEVectorInterface"):
        yield
        return
    with _replacing:
        interface, thread = ale.ALEVectorInterface, threading.get_ident()

        def for_scores(*arguments: Any, **options: Any) -> Any:
            off = [name for name in names if name in options and threading.get_ident() == thread]
            return interface(*arguments, **options | dict.fromkeys(off, False))

        ale.ALEVectorInterface = for_scores
        try:
            yield
        finally:
            ale.ALEVectorInterface = interface
