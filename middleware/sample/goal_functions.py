"""Calling a goal environment's function for many steps, whether it was written for a batch or for one step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, NoReturn

import numpy as np
import torch
from gymnasium import spaces

from engine.data.transfers import to_device, to_host
from engine.envs.kept_info import LeftOutError
from engine.errors import ConfigError

Values = np.ndarray | torch.Tensor
Infos = Sequence[Mapping[str, Any]] | None  # one for each step, if replay has kept them

_MISUSE = (ValueError, TypeError, LookupError, RuntimeError, AttributeError, AssertionError)


class GoalFunction:
    """`function(achieved_goal, desired_goal, info)`, which is tried on a few goals to find how it can be called.

    It gets arrays, or tensors if the environment has a `device`.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], space: spaces.Space, device: torch.device | None
    ) -> None:
        self.name, self._function, self._device = name, function, device
        space = deepcopy(space)
        space.seed(0)
        achieved = np.array([space.sample() for _ in range(7)])
        goal = np.concatenate([achieved[:3], achieved[:2:-1]])
        self.info_keys = self._keys_read(achieved, goal) if device is None else None  # None if it ignores `info`
        self._takes_one_info, self._any_goal = True, goal[0]
        problem = self._batch_problem(achieved, goal)
        self.takes_batches = problem is None
        if problem and self.info_keys is None and (device is not None or not self._takes_steps(achieved, goal)):
            raise ConfigError(
                f"HER calls the environment's {name} with a batch of goals and empty infos, but then {problem}. "
                "Make it return one value per row, for example by reducing over axis=-1."
            )

    def __call__(self, achieved: Values, goal: Values, infos: Infos) -> Values:
        try:
            if infos is not None and self.info_keys is not None:
                return self._with_infos(achieved, goal, infos)
            if self.takes_batches:
                return self._for_batch(achieved, goal, _NoInfos(len(goal)))
            return self._for_steps(achieved, goal, _NoInfos(len(goal)))
        except _NoInfoError as error:
            raise self._lacks_info(error) from None
        except LeftOutError as error:
            raise ConfigError(
                f"The environment's {self.name} reads info[{error}], which replay could not keep. Make it of numbers, "
                "strings, arrays, lists or dicts, and if it is large raise her.info_bytes."
            ) from None

    def sees_goals(self, achieved: np.ndarray, original: np.ndarray, infos: Sequence[Mapping[str, Any]]) -> bool:
        """Whether the goal makes a difference, as it does not if `info` holds the answer for the original one.

        If it makes one only without those infos, the function gets empty ones from here on.
        """

        def differs(infos: Infos) -> bool:
            goals = achieved, original, np.broadcast_to(self._any_goal, original.shape).copy()
            reached, *others = (self(achieved, goal, infos) for goal in goals)
            return not all(np.array_equal(reached, other) for other in others)

        if differs(infos):
            return True
        with suppress(*_MISUSE):
            if differs(None):
                self.info_keys = None
                return True
        return False

    def _with_infos(self, achieved: Values, goal: Values, infos: Sequence[Mapping[str, Any]]) -> Values:
        """As `step` calls it, if it allows that: given a batch, it may take the infos for one, and ignore them."""
        if not self._takes_one_info:
            return self._for_batch(achieved, goal, list(infos))
        try:
            return self._for_steps(achieved, goal, infos)
        except _MISUSE as error:
            with suppress(*_MISUSE):
                if (result := self._for_batch(achieved, goal, list(infos))).shape == (len(goal),):
                    self._takes_one_info = False
                    return result
            raise ConfigError(
                f"HER calls the environment's {self.name} with a step's goals and its `info`, but it raises {error!r}."
            ) from error

    def _for_batch(self, achieved: Values, goal: Values, infos: object) -> Values:
        result = self._function(achieved, goal, infos)
        if not isinstance(goal, np.ndarray) and isinstance(result, torch.Tensor):
            return result if result.ndim else result.expand(len(goal))
        result = np.asarray(result)
        return result if result.ndim else np.full(len(goal), result)

    def _for_steps(self, achieved: Values, goal: Values, infos: Sequence[Mapping[str, Any]]) -> np.ndarray:
        return np.array([self._function(*step) for step in zip(achieved, goal, infos, strict=True)]).reshape(len(goal))

    def _keys_read(self, achieved: np.ndarray, goal: np.ndarray) -> set[object] | None:
        spy = _Spy()
        steps = [(*pair, spy) for pair in zip(achieved, goal, strict=True)]
        for arguments in [*steps, (achieved, goal, [spy] * len(goal)), (achieved, goal, spy)]:
            with suppress(Exception):  # it need not allow every one of these forms
                self._function(*arguments)
        return spy.asked_for if spy.was_read else None

    def _batch_problem(self, achieved: np.ndarray, goal: np.ndarray) -> str | None:
        """A function written for one goal may accept a batch and return nonsense, so compare the two uses."""

        def results(*pair: np.ndarray) -> np.ndarray:
            first, second = pair if self._device is None else [to_device(each, self._device) for each in pair]
            return to_host(self._for_batch(first, second, _NoInfos(len(second))))

        try:
            singly = np.ravel([results(achieved[[row]], goal[[row]]) for row in range(len(goal))])
            together = results(achieved, goal)
        except _NoInfoError as error:
            if self.info_keys is None:
                raise self._lacks_info(error) from None
            return "it needs them"
        except _MISUSE as error:
            return f"it raises {error!r}"
        return None if together.shape == singly.shape and np.allclose(together, singly) else "its results differ"

    def _takes_steps(self, achieved: np.ndarray, goal: np.ndarray) -> bool:
        with suppress(*_MISUSE):
            return self._for_steps(achieved, goal, _NoInfos(len(goal))).dtype.kind in "biuf"
        return False

    def _lacks_info(self, error: KeyError) -> ConfigError:
        return ConfigError(
            f"The environment's {self.name} reads info[{error}], but this replay keeps no info. It does if the "
            "environment works in NumPy, the function reads `info` whatever the goals are, her.info_bytes is over 0, "
            "and every process builds the HerRewardModel from the environments that it collects in."
        )


class _Spy(dict[object, Any]):
    """An info that has every key, and notes which are asked for."""

    def __init__(self) -> None:
        super().__init__()
        self.was_read, self.asked_for = False, set[object]()

    def __getitem__(self, key: object) -> float:
        if not isinstance(key, int | slice):  # or it is taken for a batch's infos
            self.asked_for.add(key)
        self.was_read = True
        return 1.0

    def get(self, key: object, default: object = None) -> float:
        return self[key]

    def __contains__(self, key: object) -> bool:
        return bool(self[key])

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[object]:
        self.was_read = True
        return iter(())

    keys = values = items = __iter__  # type: ignore[assignment]

    def copy(self) -> "_Spy":
        return self


class _NoInfoError(KeyError):
    pass


class _NoInfo(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise _NoInfoError(key)


class _NoInfos(list[Any]):
    """One empty info for each row. A function that takes it for a single info finds that empty too."""

    def __init__(self, count: int) -> None:
        super().__init__([_NoInfo()] * count)

    def get(self, key: str, default: Any = None) -> Any:
        return default

    def __getitem__(self, key: Any) -> Any:
        return _NoInfo()[key] if isinstance(key, str) else super().__getitem__(key)
