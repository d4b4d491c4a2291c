"""A terminal or a scheduler signals every process of a run. Its children must live until the run has saved."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from multiprocessing import resource_tracker

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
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
        resource_tracker.ensure_running()  # which the first spawn would do, unblocking the signals
    return blocked_in_children()


def leave_to_parent(numbers: Sequence[int] = STOP_SIGNALS) -> None:
    """A handler, since SIG_IGN would pass on to the programs that this process starts."""
    for number in numbers:
        signal.signal(number, lambda *_: None)
    if _CAN_BLOCK:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def end_with_parent() -> None:
    """For a child of `multiprocessing`, which would otherwise outlive a parent that is killed."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
