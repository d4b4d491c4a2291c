"""Errors that the user can put right. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class TreadleError(ValueError):
    """A mistake in what Treadle was given. The message names the cause and the fix."""


class ConfigError(TreadleError):
    """A setting, preset, environment or space that cannot be used."""


class WiringError(TreadleError):
    """Stages that do not fit together. `stage` is the name of the one to move or mend, if that is known."""

    def __init__(self, message: str = "", stage: str | None = None) -> None:
        super().__init__(message)
        self.stage = stage


class NonFiniteError(TreadleError):
    """A NaN or an infinity in an observation, a reward or a loss. The message names its source."""


class WorkerError(RuntimeError):
    """Another process of the run failed for good. The message names it, and holds its traceback if it left one."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no known name is close."""
    by_lower_case = {each.lower(): each for each in known}
    close = get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[close[0]]}'?" if close else ""
