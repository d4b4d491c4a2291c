"""Messages for the user that do not stop a run."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from engine.terminal import if_anyone_reads

log = logging.getLogger("treadle")


class CurrentStderr(logging.Handler):
    """The live progress bar replaces sys.stderr, so that messages appear above it."""

    def emit(self, record: logging.LogRecord) -> None:
        with if_anyone_reads():
            print(self.format(record), file=sys.stderr)


@contextmanager
def notices_shown() -> Iterator[None]:
    """Python shows only warnings. A program that has set up its own logging keeps what it chose."""
    if log.hasHandlers() or log.level:
        yield
        return
    log.addHandler(handler := CurrentStderr())
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


class Notices:
    """Says each thing once, however often its cause recurs."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def say(self, message: str, level: int) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, message)

    def warn(self, message: str) -> None:
        self.say(message, logging.WARNING)
