"""A linear bandit as a service uses it: choose now, and learn the reward later."""

import json
import math
import reprlib
import threading
from collections.abc import Mapping
from numbers import Real
from os import PathLike
from pathlib import Path
from secrets import randbits, token_hex
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from engine.checkpoint.single_file import read_file, write_file
from engine.config.types import Count, Natural, NonNegative, Positive, Settings
from engine.data.batch import to_tensors
from engine.data.columns import Columns
from engine.envs.categories import CategoryCheck
from engine.envs.finite import is_finite
from engine.envs.masks import MASK, has_mask
from engine.envs.spaces import SpaceReader, space_from_state
from engine.errors import ConfigError, NonFiniteError, TreadleError
from policies.bandits.linear import LinTSPolicy, LinUCBPolicy, PosteriorDraws
from policies.bandits.ridge import ITEM, context_space
from policies.core.built import BuiltPolicy
from treadle.inference.agent import Agent, refuse_name

_KIND, _FORMAT_VERSION = "bandit", 1
_PLAIN: dict[str, Any] = {"device": "cpu", "compile": False}
_POLICIES = {"lin-ucb": LinUCBPolicy, "lin-ts": LinTSPolicy}


class Choice(NamedTuple):
    action: int
    id: str  # for `update`


class _Arguments(Settings):
    arms: Count | None
    features: Natural
    item_features: Count | None
    alpha: NonNegative
    ridge: Positive
    seed: Natural | None


class Bandit(Agent):
    """Chooses among fixed `arms`, or among items with `item_features` each. Any thread may call any method.

    With arms, an observation is a context of `features` numbers, or nothing. With items it is
    `{"item": [items, item_features]}`, with any number of items, and `"user": [features]` if there are features.
    `treadle.load` gives one for a run of `lin-ucb` or `lin-ts`, which takes that run's observations.
    """

    observation_space: Any  # a Dict where the arms have features
    action_space: spaces.Discrete

    def __init__(
        self,
        arms: int | None = None,
        features: int = 0,
        *,
        item_features: int | None = None,
        algorithm: str = "lin-ucb",
        alpha: float = 1.0,
        ridge: float = 1.0,
        seed: int | None = None,
    ) -> None:
        sizes = {"arms": arms, "features": features, "item_features": item_features}
        given = _Arguments.check({**sizes, "alpha": alpha, "ridge": ridge, "seed": seed})
        if (arms is None) == (item_features is None):
            raise ConfigError("Give a Bandit either arms, their number, or item_features, the length of an item's row.")
        if algorithm not in _POLICIES:
            raise ConfigError(f"algorithm should be {' or '.join(_POLICIES)} (got {algorithm!r}).")
        context = {"user": _numbers(given.features)} if features else {}
        if given.item_features is not None:
            space: Any = spaces.Dict({ITEM: _numbers(1, given.item_features), **context})
        else:
            space = context.get("user", spaces.Discrete(1))
        cfg = {"ridge": ridge, "explore": {"alpha": alpha}}
        seed = randbits(32) if given.seed is None else given.seed
        self._begin(_POLICIES[algorithm](space, spaces.Discrete(given.arms or 1), cfg, seed=seed, **_PLAIN))

    @classmethod
    def from_policy(cls, policy: BuiltPolicy) -> Self:
        """Serve a `LinUCBPolicy` or `LinTSPolicy`, which is not copied."""
        bandit = cls.__new__(cls)
        bandit._begin(policy)
        return bandit

    @property
    def pending(self) -> list[str]:
        """The ids of the choices that await their rewards, oldest first."""
        with self._lock:
            return list(self._pending)

    def choose(self, obs: Any = None, *, action_mask: Any = None, id: str | None = None) -> Choice:
        """Explore, and keep the choice until `update` or `forget`. `id` may be your own, such as a request's."""
        features, allowed = self._read(obs, action_mask)
        if not isinstance(id := token_hex(16) if id is None else id, str):
            raise TreadleError(f"A choice's id should be text (got {id!r}).")
        with self._lock:
            if id in self._pending:
                raise TreadleError(f"The choice {id!r} is pending already. Give each choice its own id.")
            index = self._best(features, allowed, explore=True)
            self._pending[id] = index, features[0, index].clone()
        return Choice(index + int(self.action_space.start), id)

    def update(self, choice: Choice | str, reward: float) -> None:
        """Learn a pending choice's reward. Rewards may come in any order."""
        if not (isinstance(reward, Real | np.bool_) and math.isfinite(reward)):
            raise TreadleError(f"A reward should be one finite number (got {reward!r}). The choice is still pending.")
        with self._lock:
            index, features = self._pending[key := self._key(choice)]
            self.policy.model.add(
                torch.tensor([index]), features[None], torch.tensor([float(reward)], dtype=torch.float64)
            )
            del self._pending[key]

    def forget(self, choice: Choice | str) -> None:
        """Drop a pending choice whose reward will never be known."""
        with self._lock:
            del self._pending[self._key(choice)]

    def estimate(self, obs: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Each action's expected reward, and the deviation of that estimate."""
        features, _ = self._read(obs, None)
        with self._lock:
            mean, whitened = self.policy.model.estimate(features)
        return mean[0].numpy(), whitened[0].norm(dim=1).numpy()

    def act(self, obs: Any = None, deterministic: bool = True, *, action_mask: Any = None, agent: Any = None) -> int:
        """An action that awaits no reward; by default the one expected to pay most."""
        refuse_name(agent)
        features, allowed = self._read(obs, action_mask)
        with self._lock:
            return self._best(features, allowed, explore=not deterministic) + int(self.action_space.start)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file, with the pending choices. It replaces an earlier one whole, or not at all."""
        with self._saving:
            with self._lock:
                policy, pending = self.policy.state_dict(), self._pending.copy()
            state = {
                "algorithm": "lin-ts" if isinstance(self.policy.model, PosteriorDraws) else "lin-ucb",
                "settings": self.policy.cfg.model_dump(),
                "policy": policy,
                "ids": np.frombuffer(json.dumps(list(pending)).encode(), np.uint8),  # a file's header is limited
                "actions": np.array([index for index, _ in pending.values()], np.int64),
                "features": torch.stack([features for _, features in pending.values()]) if pending else [],
            }
            write_file(Path(path).expanduser(), _KIND, _FORMAT_VERSION, state)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """The bandit that `save` wrote. It goes on exactly as that one would have."""
        if (path := Path(path).expanduser()).is_dir():
            raise TreadleError(f"{path} is a folder, and not a file from Bandit.save. For a run, use treadle.load.")
        state = read_file(path, _KIND, _FORMAT_VERSION)
        observations, actions = (
            space_from_state(state["policy"][f"{name}_space"]) for name in ("observation", "action")
        )
        policy = _POLICIES[state["algorithm"]](observations, actions, state["settings"], seed=0, **_PLAIN)
        policy.load_state_dict(state["policy"])
        bandit = cls.from_policy(policy)
        choices = zip(state["actions"].tolist(), state["features"], strict=True)
        bandit._pending = dict(zip(json.loads(state["ids"].tobytes()), choices, strict=True))
        return bandit

    def _begin(self, policy: BuiltPolicy) -> None:
        super().__init__(policy)
        self._pending: dict[str, tuple[int, Tensor]] = {}
        self._lock, self._saving = threading.Lock(), threading.Lock()
        self._context = context_space(self.observation_space)
        if self._context is not None:
            self._reader, self._check_categories = SpaceReader(self._context), CategoryCheck(self._context)

    def _key(self, choice: Choice | str) -> str:
        key = choice.id if isinstance(choice, Choice) else choice
        if not isinstance(key, str) or key not in self._pending:
            raise TreadleError(
                f"No choice {key!r} is pending. Give what choose() returned, or its id. It may have been updated or "
                "forgotten already, or made after the save that this bandit was loaded from."
            )
        return key

    def _best(self, features: Tensor, allowed: np.ndarray, explore: bool) -> int:
        policy = self.policy
        alpha = policy.exploration(policy.env_step)["alpha"]
        scores = policy.model.scores(features, alpha, policy.rng) if explore else policy.model.estimate(features)[0]
        return int(np.where(allowed, scores[0].numpy(), -np.inf).argmax())

    def _read(self, obs: Any, mask: Any) -> tuple[Tensor, np.ndarray]:
        """[1, actions, size] features, and which actions are allowed. Unlike a run's, these vary in number."""
        space, model = self.observation_space, self.policy.model
        if obs is None and space != spaces.Discrete(1):
            raise TreadleError(f"This bandit needs an observation, of {space}.")
        if has_mask(space) and not isinstance(obs, Mapping):
            obs = {"observation": obs}  # where a run puts it, beside a mask from `info`
        if mask is None and isinstance(obs, Mapping):
            mask = obs.get(MASK)
        keyed = isinstance(obs, Mapping) and isinstance(space, spaces.Dict)
        if keyed and (unknown := [key for key in obs if key not in {*space, MASK}]):
            raise TreadleError(
                f"This bandit would ignore {unknown[0]!r}. It reads {', '.join(sorted({*space, MASK}))}."
            )
        seen = Columns({MASK: np.ones((1, 1))})
        if self._context is not None:
            seen = self._reader.one(0 if obs is None else obs)
            self._check_categories(seen)
        if model.shared:
            seen[ITEM] = _items(obs, space[ITEM].shape[1])[None]
        if not is_finite(seen):
            raise NonFiniteError(f"The observation holds a NaN or an infinity: {reprlib.repr(obs)}")
        features = model.features(self.policy.normalized(to_tensors(Columns(obs=seen))).obs)
        return features, _allowed(mask, features.shape[1])


def _numbers(*shape: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def _items(obs: Any, size: int) -> np.ndarray:
    wanted = f'The observation should be a dict whose "{ITEM}" has one or more rows of {size} numbers'
    try:
        items = np.array(obs[ITEM], np.float32)
    except (LookupError, TypeError, ValueError):
        raise TreadleError(f"{wanted} (got {reprlib.repr(obs)}).") from None
    if items.shape[1:] != (size,) or not len(items):
        raise TreadleError(f"{wanted}, but its shape is {list(items.shape)}.")
    return items


def _as_numbers(mask: Any) -> np.ndarray:
    try:
        return np.asarray(mask, np.float64)
    except (TypeError, ValueError):
        return np.zeros(0)


def _allowed(mask: Any, actions: int) -> np.ndarray:
    allowed = np.ones(actions) if mask is None else _as_numbers(mask)
    if allowed.shape != (actions,) or not {0, 1}.issuperset(allowed.tolist()) or not allowed.any():
        raise TreadleError(
            f"{MASK} should have a 0 or a 1 for each of {actions} actions, and allow one (got {reprlib.repr(mask)})."
        )
    return allowed != 0
