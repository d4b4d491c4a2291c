"""What is read from environments' `info`: success, action masks, and the numbers that `env.info_keys` names."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from engine.envs.checks import WHOLE_INFO
from engine.envs.kept_info import InfoPacker
from engine.envs.masks import MASK, UNUSED_MASK, InfoMasks
from engine.errors import did_you_mean
from engine.notices import Notices

OWN_RETURN = "return_before_shaping"  # in an episode's last info, if a wrapper has changed its rewards
_PATIENCE = 1_000  # steps, and one whole episode, before a key that has not appeared is pointed out
_ABSENT = object()


class InfoNumbers:
    """Gathers the values of some keys. A dotted key reaches into nested dicts."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = list(dict.fromkeys(keys))
        self._values: dict[str, list[float]] = {}
        self._unseen, self._others = self._keys.copy(), set[str]()
        self._steps = 0
        self._notices = Notices()

    def on_step(self, info: Mapping[str, Any], ended: bool, reduce: Callable[[Any], Any] | None = None) -> None:
        """`reduce` makes one number of a value that is for many environments."""
        for key in self._keys:
            if (value := _look_up(info, key)) is not _ABSENT:
                self._add(key, value if reduce is None else reduce(value))
        if self._unseen:
            self._others.update(_paths(info))
            self._steps += 1
            if ended and self._steps >= _PATIENCE:
                self.name_unseen()

    def take(self) -> dict[str, list[float]]:
        values, self._values = self._values, {}
        return values

    def name_unseen(self) -> None:
        if not self._steps:
            return
        for key in self._unseen:
            self._notices.warn(
                f"env.info_keys: '{key}' has not been in any step's info.{did_you_mean(key, self._others)} "
                f"The keys so far: {', '.join(sorted(self._others)) or 'none'}."
            )
        self._unseen.clear()

    def _add(self, key: str, value: Any) -> None:
        if key in self._unseen:
            self._unseen.remove(key)
        if hasattr(value, "item") and math.prod(value.shape) == 1:  # an array or a tensor
            value = value.item()
        if isinstance(value, int | float):
            self._values.setdefault(key, []).append(float(value))
        else:
            self._notices.warn(f"env.info_keys: '{key}' holds something other than one number, which is not logged.")


class InfoReader:
    """A backend shows it each episode's last info and, if it is `thorough`, every other info too."""

    def __init__(self, masks: InfoMasks | None, numbers: InfoNumbers | None, masks_wanted: bool) -> None:
        self.masks, self.numbers = masks, numbers
        self.packer: InfoPacker | None = None
        self.thorough = masks is not None or numbers is not None
        self.own_returns: dict[int, float] = {}  # by environment, of the episodes that have just ended
        self._would_miss_mask = masks_wanted and masks is None
        self._notices = Notices()

    def pack_with(self, packer: InfoPacker) -> None:
        self.packer, self.thorough = packer, True

    def on_reset(self, index: int, info: Mapping[str, Any]) -> None:
        if self.masks is not None:
            self.masks.on_reset(index, info)

    def on_step(self, index: int, info: Mapping[str, Any], ended: bool) -> None:
        if self.masks is not None:
            self.masks.on_step(index, info, ended)
        if self.numbers is not None:
            self.numbers.on_step(info, ended)
        if self.packer is not None:
            self.packer.on_step(index, info)

    def tells_of_ends(self, info: Mapping[str, Any]) -> bool:
        """Whether `on_end` could find anything in a vector environment's info."""
        return not info.keys().isdisjoint((OWN_RETURN, MASK, "is_success", "final_info", WHOLE_INFO))

    def on_end(self, index: int, info: Mapping[str, Any]) -> bool | None:
        """Whether the episode was a success, if the environment says."""
        if OWN_RETURN in info:
            self.own_returns[index] = float(info[OWN_RETURN])
        if self._would_miss_mask and MASK in info:
            self._notices.warn(UNUSED_MASK)
        return bool(info["is_success"]) if "is_success" in info else None


def info_of_one(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One environment's part of a vector environment's info, in which `_key` says who has `key`."""
    own = {}
    for key, value in info.items():
        is_marker = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if not is_marker and ((present := info.get(f"_{key}")) is None or present[index]):
            if isinstance(value, dict):
                own[key] = info_of_one(value, index)
            else:
                own[key] = value[index] if isinstance(value, list | tuple) or np.ndim(value) else value
    return own


def _look_up(info: Any, key: str) -> Any:
    if not isinstance(info, Mapping):
        return _ABSENT
    if key in info:
        return info[key]
    outer, dot, inner = key.partition(".")
    return _look_up(info.get(outer), inner) if dot else _ABSENT


def _paths(info: Mapping[str, Any]) -> Iterator[str]:
    for key, value in info.items():
        yield from (f"{key}.{inner}" for inner in _paths(value)) if isinstance(value, dict) else [str(key)]
