"""Messages for the user that do not stop a run."""

import logging

log = logging.getLogger("treadle")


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
