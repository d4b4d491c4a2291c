"""Ctrl-C, SIGTERM and SIGHUP, held back until the iteration is over and a checkpoint can be taken."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, NoReturn

from engine.notices import log
from engine.signals import STOP_SIGNALS
from engine.terminal import discard_unread_output

_ECHO_SECONDS = 0.2  # `timeout` and `make` pass on a signal that the whole group got already


class CutShort(BaseException):
    """Ends an iteration that is waiting for collectors that hang or have failed, so that a checkpoint can be taken."""


def _is_ours(number: signal.Signals) -> bool:
    """One that is ignored stays so. A program that handles SIGHUP has its own use for it, such as reloading."""
    handler = signal.getsignal(number)
    return handler == signal.SIG_DFL if number.name == "SIGHUP" else handler not in (signal.SIG_IGN, None)


class Interrupts:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._since = 0.0

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Only the main thread gets signals."""
        heard = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        numbers = [number for number in heard if _is_ours(number)]
        self.signal = None
        handlers = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def stop(self) -> NoReturn:
        assert self.signal is not None
        discard_unread_output()
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)

    def _note(self, number: int, frame: Any) -> None:
        discard_unread_output()
        if self.signal is None:
            self.signal, self._since = number, monotonic()
            # In a thread, since this handler may have broken into a write to the same stream.
            message = "Stopping after this iteration, with a checkpoint. Press Ctrl-C again to stop at once."
            threading.Thread(target=log.warning, args=(message,), daemon=True).start()
        elif number == signal.SIGINT and monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt
