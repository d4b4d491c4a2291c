"""From `key=low..high` and `key=a,b,c` to what a sweep may try. No torch, so that mistakes show at once."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.config.schema import setting
from engine.errors import ConfigError
from treadle.config.load import load_config
from treadle.config.typed import Config
from treadle.experiments.variants import choices_in, seeded_configs, variant_config

_NUMBER = r"[-+]?(?:\d[\d_]*(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"\s*({_NUMBER})\s*\.\.\s*({_NUMBER})\s*(:\s*log)?\s*")


class Range(NamedTuple):
    low: float
    high: float
    log: bool
    whole: bool


@dataclass
class SearchSpace:
    preset: str
    fixed: list[str]
    open: dict[str, Range | list[str]]

    def assignments(self, chosen: Mapping[str, Any]) -> list[str]:
        return [*self.fixed, *(f"{key}={chosen[key]}" for key in self.open)]

    def config(self, chosen: Mapping[str, Any]) -> Config:
        return variant_config(self.preset, self.assignments(chosen))

    def configs(self, chosen: Mapping[str, Any], seeds: int) -> list[Config]:
        return seeded_configs(self.preset, self.assignments(chosen), seeds)

    def first(self) -> dict[str, Any]:
        return {key: among[0] for key, among in self.open.items()}


def search_space(preset: str, assignments: Sequence[str]) -> SearchSpace:
    """Each choice, and each end of a range, is checked here."""
    space = SearchSpace(preset, [], {})
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        if key in space.open:
            raise ConfigError(f"{key} is given twice.")
        if found := _RANGE.fullmatch(text):
            space.open[key] = _range(key, *found.groups())
        elif len(choices := choices_in(assignment)) > 1:
            space.open[key] = [choice.partition("=")[2] for choice in choices]
        else:
            space.fixed.append(assignment)
    if not space.open:
        raise ConfigError("Give a key a range or choices, as in policy.learn.learning_rate=1e-4..1e-2:log.")
    reads_data = False
    for key, among in space.open.items():
        for value in among[:2] if isinstance(among, Range) else among:
            try:
                reads_data |= "data" in space.configs({**space.first(), key: value}, 1)[0]
            except ConfigError as error:
                raise ConfigError(f"With {key}={value}: {error}") from None
        if isinstance(among, Range):
            space.open[key] = among._replace(whole=_is_whole(space, key, among))
    if not reads_data:
        load_config(preset, *space.assignments(space.first()))  # which refuses data that no trial reads
    return space


def _range(key: str, low: str, high: str, log: str | None) -> Range:
    if key == "seed":
        raise ConfigError("Every trial runs on the same seeds. Give their number with --seeds, and the first as seed=.")
    whole = all(re.fullmatch(r"[-+\d_]+", end) for end in (low, high))
    try:
        start, end = (int(each) if whole else float(each) for each in (low, high))
    except ValueError as error:
        raise ConfigError(f"{key}: {error}") from None
    if not (-math.inf < start < end < math.inf) or (log and start <= 0):
        raise ConfigError(f"{key}: a range goes from a lower number to a higher, and with :log both are above 0.")
    return Range(start, end, bool(log), whole)


def _is_whole(space: SearchSpace, key: str, among: Range) -> bool:
    """The setting says whether 0..1 has two values. For an argument that may not be a float, the writing does."""
    if ".kwargs." in key:
        return among.whole and not isinstance(
            setting(space.config({**space.first(), key: among.low}), key, None), float
        )
    fraction = among.low + min(among.high - among.low, 1) / math.pi
    try:
        space.config({**space.first(), key: fraction})
    except ConfigError:
        return True
    return False
