"""A terminal or a scheduler signals every process of a run. Its children must live until the run has saved."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from multiprocessing import resource_tracker

from engine.terminal import discard_unread_output

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))
_CAN_BLOCK = hasattr(signal, "pthread_sigmask")


@contextmanager
def blocked_in_children() -> Iterator[None]:
    """A process that is started inside does not get them until it has called `leave_to_parent`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if _CAN_BLOCK else ()
    try:
        yield
    finally:
        if _CAN_BLOCK:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def blocked_in_spawned_children() -> AbstractContextManager[None]:
    """The same, for processes that `multiprocessing` spawns."""
    if os.name == "posix":
        with blocked_in_children():  # the tracker ignores SIGINT and SIGTERM, but SIGHUP would end it
            resource_tracker.ensure_running()  # which the first spawn would do, unblocking the signals
    return blocked_in_children()


def leave_to_parent(numbers: Sequence[int] = STOP_SIGNALS) -> None:
    """A handler, since SIG_IGN would pass on to the programs that this process starts."""
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: discard_unread_output())
    if _CAN_BLOCK:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def end_with_parent(after_seconds: float = 0) -> None:
    """For a child of `multiprocessing`, which would otherwise outlive a parent that is killed."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            time.sleep(after_seconds)
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
