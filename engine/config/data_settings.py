"""The `data` group of a config."""

import os
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, field_validator, model_validator

from engine.config.types import Count, Settings


def _found_from_anywhere(given: Any) -> Any:
    """A path that exists is made absolute, so that a run can be resumed from another folder."""
    if not isinstance(given, str | os.PathLike):
        return given
    path = os.path.expanduser(given)  # noqa: PTH111 (Path's raise on odd names)
    return os.path.abspath(path) if os.path.exists(path) else os.fspath(given)  # noqa: PTH100, PTH110


Location = Annotated[str, BeforeValidator(_found_from_anywhere)]


class SpaceSettings(Settings):
    """Choices, or a Box. The shape comes from the data."""

    n: Count | list[Count] | None = None
    low: float | list[float] | None = None
    high: float | list[float] | None = None

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if not (self.low is None) == (self.high is None) == (self.n is not None):
            raise ValueError("should give either n, the number of choices, or both low and high")
        return self


class DataSettings(Settings):
    fixed_on_resume = ("data.action_space", "data.observation_space", "data.cut_at_time_limit")

    source: Location | None = None
    observation_space: SpaceSettings | None = None
    action_space: SpaceSettings | None = None
    cut_at_time_limit: bool = True  # a file that does not say where its episodes were truncated

    @field_validator("source")
    @classmethod
    def _is_local(cls, source: str | None) -> str | None:
        if source is not None and "://" in source:
            raise ValueError("should be on this machine, since Treadle downloads nothing")
        return source
