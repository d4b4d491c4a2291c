"""The words in which stages say what they do to the data, and what they need of it."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from typing import Any

from engine.errors import WiringError, did_you_mean
from engine.runner.context import Context

# In `reads` and `writes`, these stand for whichever of the fields holds the data at the stage's place.
FRESH_DATA = "trajectories|episodes"
ANY_DATA = "trajectories|episodes|train_data"


class Mark(StrEnum):
    """Something that has been done to a batch. It stays with the batch, and passes to what is made from it."""

    COLLECTED = "collected"
    FRAGMENTS = "cut into fragments"
    BY_POLICY = "split by policy"
    ADAPTED_TO = "adapted to"
    EXCHANGED = "sent to the learner"
    STORED = "pushed to replay"
    REPLAYED = "drawn from replay"
    WINDOWS = "in windows"
    SEQUENCES = "in sequences"
    IMAGINED = "imagined"
    RELABELLED = "relabelled"
    REWARDED = "given a model's reward"
    FOLDED = "folded over n steps"
    POSTPROCESSED = "postprocessed"
    TRAINED_ON = "trained on"
    EVALUATED = "evaluated"


# One mark, several, or a dict from each to the fix that an error should give.
Marks = Mark | str | Iterable[Mark | str] | Mapping[Any, str]
DeclaredMarks = Marks | Callable[..., Marks]  # or a function of the factory's arguments that it names


def marks_of(declared: DeclaredMarks, arguments: Mapping[str, Any]) -> dict[str, str]:
    """Each mark with its fix, which is empty if it has none."""
    if callable(declared):
        declared = declared(**{name: arguments.get(name) for name in inspect.signature(declared).parameters})
    if isinstance(declared, Mapping):
        return dict(declared)
    return dict.fromkeys([declared] if isinstance(declared, str) else declared, "")


def check_known(marks: Iterable[object], keyword: str, stage: str) -> None:
    """`forbids` may also name a standard field of the context."""
    for mark in marks:
        if not (isinstance(mark, Mark) or (keyword == "forbids" and mark in Context.__annotations__)):
            hint = did_you_mean(str(mark), Mark.__members__)
            raise WiringError(f"{stage} {keyword} {mark!r}, which is no mark.{hint} Use those of engine.Mark.", stage)
