"""Ctrl-C and SIGTERM, held back until the iteration is over and a checkpoint can be taken."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, NoReturn

from engine.notices import log
from engine.signals import STOP_SIGNALS

_ECHO_SECONDS = 0.2  # `timeout` and `make` pass on a signal that the whole group got already


class CutShort(BaseException):
    """Ends an iteration that is waiting for collectors that hang, so that the checkpoint can be taken after all."""


class Interrupts:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._since = 0.0

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Only the main thread gets signals. One that this process was told to ignore stays ignored."""
        heard = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        numbers = [number for number in heard if signal.getsignal(number) not in (signal.SIG_IGN, None)]
        self.signal = None
        handlers = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def stop(self) -> NoReturn:
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + signal.SIGTERM)

    def _note(self, number: int, frame: Any) -> None:
        if self.signal is None:
            self.signal, self._since = number, monotonic()
            # In a thread, since this handler may have broken into a write to the same stream.
            message = "Stopping after this iteration, with a checkpoint. Press Ctrl-C again to stop at once."
            threading.Thread(target=log.warning, args=(message,), daemon=True).start()
        elif number == signal.SIGINT and monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt
