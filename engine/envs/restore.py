"""Putting an environment back in mid-episode, by playing the episode's actions again. No torch, as in `checks`."""

import hashlib
import json
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from engine.data.columns import leaves
from engine.envs.carried import Carried
from engine.envs.checks import CheckedEnv
from engine.envs.layers import layers_of
from engine.envs.spaces import SpaceReader

LONGEST_LOG = 50_000


def global_generators() -> tuple[Any, Any]:
    """The states of `random` and `numpy.random`, in a form that can be saved and compared."""
    name, keys, *rest = np.random.get_state()
    return random.getstate(), (name, np.asarray(keys).tolist(), *rest)


def set_global_generators(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


@contextmanager
def global_draws_undone() -> Iterator[None]:
    before = global_generators()
    try:
        yield
    finally:
        set_global_generators(before)


class ReplayableMember(CheckedEnv):
    """Keeps what its episode began from, and the actions since."""

    def __init__(self, env: gym.Env, has_own_process: bool = False) -> None:
        super().__init__(env, has_own_process)
        self.saved_episode: Mapping[str, Any] = {}  # what `replay` plays: a vector environment can only set it apart
        self._seed: int | None = None
        self._began_from: dict[str, Any] | None = None  # None in the episode that the seed began
        self._actions: list[Any] = []
        self._latest: tuple[Any, ...] = ()
        self._return = 0.0
        self._carried = Carried(layers_of(env))
        self._carried_in: dict[str, Any] = {}  # to the episode under way

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is None:
            self._began_from = self._generators()
        else:
            self._seed, self._began_from = seed, None
        self._carried_in = self._carried.state()
        observation, info = super().reset(seed=seed)
        if seed is not None:
            self._carried = Carried(layers_of(self.env))  # a generator may be made from the seed
        self._actions, self._return, self._latest = [], 0.0, (observation, 0.0, False, False, info)
        return observation, info

    def step(self, action: Any) -> Any:
        if len(self._actions) <= LONGEST_LOG:
            kind = type(action)  # it is copied, since the step may change it
            self._actions.append(action if kind is int else action.copy() if kind is np.ndarray else deepcopy(action))
        self._latest = result = CheckedEnv.step(self, action)
        self._return += result[1]
        return result

    def episode(self) -> dict[str, Any]:
        """What `replay` needs."""
        return {
            "seed": self._seed,
            "began_from": self._began_from,
            "carried_in": self._carried_in,
            "carried": self._carried.state(),
            "steps": len(self._actions),
            "actions": _packed(self.action_space, self._actions) if 0 < len(self._actions) <= LONGEST_LOG else None,
            "fingerprint": self._fingerprint(),
        }

    def replay(self) -> str | None:
        """Play `saved_episode` again. Returns None if it arrives where that was saved, and else what went wrong."""
        problem = self._play_again(self.saved_episode)
        self._carried.restore(self.saved_episode.get("carried", {}))  # statistics outlast an episode that is lost
        return problem

    def _play_again(self, saved: Mapping[str, Any]) -> str | None:
        if saved["steps"] and saved["actions"] is None:
            return f"its episode is over {LONGEST_LOG:,} steps long"
        try:
            if saved["began_from"] is not None:
                self.reset(seed=saved["seed"])  # for whatever the environment makes once, from its seed
                self._set_generators(saved["began_from"])
            self._carried.restore(saved.get("carried_in", {}))
            before = global_generators()
            self.reset(seed=saved["seed"] if saved["began_from"] is None else None)
            for action in _unpacked(self.action_space, saved["actions"], saved["steps"]):
                if any(self.step(action)[2:4]):
                    break
        except Exception as error:  # an environment that has gone another way may refuse the old actions
            return f"playing its episode again raised {error!r}"
        if not self.has_own_process and global_generators() != before:
            # Others drew from them in between, so even an equal observation may hide a different state.
            return "it draws from `random` or `numpy.random` (use self.np_random, or set env.subprocess=true)"
        return None if self._fingerprint() == saved["fingerprint"] else "playing its episode again gave another result"

    def _generators(self) -> dict[str, Any]:
        own = self.unwrapped._np_random  # reading np_random would make an unseeded one where there is none
        return {
            "own": own.bit_generator.state if isinstance(own, np.random.Generator) else None,
            "global": global_generators() if self.has_own_process else None,
        }

    def _set_generators(self, states: Mapping[str, Any]) -> None:
        if states["own"] is not None:
            bare = self.unwrapped  # whose np_random may be a property that gives another
            bare._np_random = own = bare._np_random or np.random.default_rng()
            own.bit_generator.state = states["own"]
        if states["global"] is not None:
            set_global_generators(states["global"])

    def _fingerprint(self) -> str:
        observation, _, terminated, truncated, _ = self._latest
        facts = [len(self._actions), self._return, terminated, truncated, self._generators()]
        digest = hashlib.sha256(json.dumps(facts, default=np.ndarray.tolist).encode())
        for _, part in leaves(SpaceReader(self.observation_space).one(observation)):
            digest.update(part.tobytes())
        return digest.hexdigest()


def _packed(space: gym.Space, actions: list[Any]) -> Any:
    """Arrays with a row for each step. Python's own integers stay so, since NumPy's promote other dtypes."""
    if type(actions[0]) is int:
        return actions.copy()
    rows: Any = create_empty_array(space, len(actions))
    return concatenate(space, actions, rows)


def _unpacked(space: gym.Space, packed: Any, steps: int) -> Iterable[Any]:
    if not steps or isinstance(packed, list):
        return packed or []
    return iterate(batch_space(space, steps), deepcopy(packed))
