"""Messages for the user that do not stop a run."""

import logging

log = logging.getLogger("treadle")


class Notices:
    """Says each warning once, however often its cause recurs."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message)
