"""The kinds of value a setting can have, and the base of every group of settings."""

import math
import reprlib
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError

from engine.config.suggestions import fields_of, group_in, no_such_setting
from engine.errors import ConfigError


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _schedule(value: Any, high: float) -> Any:
    def number(given: Any, high: float) -> float:
        try:
            level = float(_not_a_flag(given))
        except (TypeError, ValueError, OverflowError):
            raise ValueError("should be a number, or a list of [env_step, value] points") from None
        if not (0 <= level <= high and math.isfinite(level)):
            raise ValueError("should be 0 or more" if high == math.inf else f"should be between 0 and {high:g}")
        return level

    if not isinstance(value, list | tuple):
        return number(value, high)
    if not value or not all(isinstance(point, list | tuple) and len(point) == 2 for point in value):
        raise ValueError("should be a list of [env_step, value] points")
    if not all(number(step, math.inf).is_integer() for step, _ in value):
        raise ValueError("should give each step as a whole number, or as a share of the run such as 50%")
    points = [[round(number(step, math.inf)), number(level, high)] for step, level in value]
    if any(before[0] > after[0] for before, after in pairwise(points)):
        raise ValueError("should list its points in order of env_step")
    return points


Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
Number = Annotated[float, BeforeValidator(_not_a_flag), Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Scheduled = Annotated[Any, PlainValidator(partial(_schedule, high=math.inf))]
ScheduledFraction = Annotated[Any, PlainValidator(partial(_schedule, high=1))]

IS_FIXED: dict[str, bool] = {}  # by pattern, from every group of settings that has been imported
MEMORY: dict[tuple[str, ...], "Unit"] = {}  # likewise

# What takes memory: a transition as it is collected, in replay or in a network's layers; one output of the policy's
# network; one number of a batch; a byte; a copy of a module.
Unit = Literal["row", "stored row", "trained row", "output", "number", "byte", "module"]


class Settings(BaseModel):
    """A group of settings with defaults, in which an unknown key is an error.

    `fixed_on_resume` lists the full keys that shape saved state, and so cannot change once a run has begun.
    `free_on_resume` lists those that can. A `*` stands for any text, and the longest pattern that fits a key decides.
    `takes_memory` says what the product of some keys counts, so that a size which cannot fit is refused.
    """

    model_config = ConfigDict(extra="forbid", defer_build=True, protected_namespaces=())

    fixed_on_resume: ClassVar[tuple[str, ...]] = ()
    free_on_resume: ClassVar[tuple[str, ...]] = ()
    takes_memory: ClassVar[Mapping[tuple[str, ...], Unit]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        MEMORY.update(cls.takes_memory)
        IS_FIXED.update(dict.fromkeys(cls.fixed_on_resume, True), **dict.fromkeys(cls.free_on_resume, False))

    @classmethod
    def check(cls, given: object, path: str = "") -> Self:
        """Fill in the defaults, or raise a ConfigError that gives each faulty key in full. `path` is the group's."""
        try:
            return cls.model_validate({} if given is None else given)
        except ValidationError as error:
            raise ConfigError("\n".join(_describe(cls, path, fault) for fault in error.errors())) from None


def _describe(settings: type[BaseModel], path: str, fault: Mapping[str, Any]) -> str:
    location = fault["loc"]
    key = _dotted(path, *location)
    if fault["type"] == "extra_forbidden":
        around = {_dotted(path, name): annotation for name, annotation in fields_of(settings).items()}
        return no_such_setting(_dotted(path, *location[:-1]), location[-1], _fields_at(settings, location[:-1]), around)
    given = reprlib.repr(fault["input"])
    if fault["type"] == "model_type":
        return f"{key}: should be a group of settings, as in {key}.NAME=VALUE (got {given})."
    problem = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if fault["type"] == "tuple_type":
        problem = "should be a list, such as [64, 64]"
    if isinstance(fault["input"], Mapping):
        return f"{key}: {problem}."
    return f"{key}: {problem} (got {given})."


def _dotted(path: str, *parts: Any) -> str:
    return ".".join(filter(None, [path, *map(str, parts)]))


def _fields_at(settings: type[BaseModel], location: tuple[Any, ...]) -> dict[str, Any]:
    fields = fields_of(settings)
    for name in location:
        if not isinstance(name, int):  # a place in a list
            fields = fields_of(group_in(fields[name]))
    return fields
