"""Who says which of two segments is the better. No torch or NumPy, so that mistakes in a config show at once."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from engine.config.parts import Kind, Part
from engine.config.types import Fraction, Natural, NonNegative, Number, Positive
from engine.errors import ConfigError

if TYPE_CHECKING:
    import numpy as np

    from engine.data.columns import Columns

PREFERENCES = {"left": 0.0, "right": 1.0, "equal": 0.5}  # the chance that the right segment is the better
ANSWERS = (*PREFERENCES, "skip")

TEACHERS = Kind(
    "teacher",
    built_in={"scripted": f"{__name__}:scripted", "browser": f"{__name__}:Browser"},
    supplied=("rng",),
    positional=("left", "right"),
)


def scripted(
    left: Columns,
    right: Columns,
    rng: np.random.Generator,
    mistakes: Fraction = 0.0,
    skip_below: Number | None = None,
    tie_within: NonNegative = 0.0,
    rationality: Positive | None = None,
    discount_factor: Fraction = 1.0,
) -> str:
    """It prefers the higher true return, with the flaws of B-Pref's teachers (Lee 2021)."""
    returns = [each.reward.sum(dtype=float) for each in (left, right)]
    if skip_below is not None and max(returns) < skip_below:
        return "skip"
    if abs(returns[0] - returns[1]) <= tie_within:
        return "equal"
    # A forgetful teacher weighs a segment's last steps most.
    first, second = (
        each.reward[::-1] @ [discount_factor**age for age in range(len(each.reward))] for each in (left, right)
    )
    doubt = 0 if rationality is None else rng.logistic(scale=1 / rationality)
    return "right" if (second - first > doubt) != (rng.random() < mistakes) else "left"


class Browser:
    """A person, who answers on a page. With a `port` of 0, the system chooses one."""

    def __init__(self, port: Annotated[Natural, Field(le=65_535)] = 0) -> None:
        self.port = port


def make_teacher(part: Part, key: str, rng: np.random.Generator | None) -> Browser | Callable[[Columns, Columns], Any]:
    found = TEACHERS.find(part.type, key)
    if not inspect.isclass(found):
        arguments = TEACHERS.arguments(found, part.kwargs, key, {"rng": rng})
        return lambda left, right: found(left, right, **arguments)
    if found is not Browser:
        raise ConfigError(f"{key} names the class {found.__name__}. Name a function of two segments.")
    return Browser(**replace(TEACHERS, positional=()).arguments(Browser, part.kwargs, key, {}))  # type: ignore[arg-type]
