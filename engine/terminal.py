"""A run must be able to go on, and to save, when its terminal has closed or the reader of its pipe has ended."""

import os
import select
from collections.abc import Iterator
from contextlib import contextmanager

_STDOUT_AND_STDERR = (1, 2)


def discard_unread_output() -> None:
    """Send to nowhere what would otherwise raise an error in whoever prints next."""
    for descriptor in filter(_has_no_reader, _STDOUT_AND_STDERR):
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, descriptor)
        os.close(nowhere)


@contextmanager
def if_anyone_reads() -> Iterator[None]:
    """Around output that the run can do without."""
    try:
        yield
    except OSError:
        discard_unread_output()


def _has_no_reader(descriptor: int) -> bool:
    if not hasattr(select, "poll"):
        return False
    watch = select.poll()
    watch.register(descriptor, select.POLLOUT)
    return any(events & (select.POLLHUP | select.POLLERR) for _, events in watch.poll(0))
