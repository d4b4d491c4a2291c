"""A program that ends processes once their parent has gone. Its arguments are the parent's id, and then theirs.

A process cannot be left to do that itself: it may be stuck in native code, or be one that Treadle did not start.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count

import psutil

_SECONDS_BETWEEN_LOOKS = 0.2
_LOOKS_BETWEEN_COUNTS = 10  # counting descendants reads every process of the machine
_SECONDS_TO_CLOSE = 1.0  # one that is not stuck sees that its parent has gone, and closes its environment


def families(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Each with its descendants, such as a simulator that an environment has started."""
    found = {process for process in processes if process.is_running()}
    children = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process)
    unvisited = list(found)
    while unvisited:
        unvisited += (new := set(children[unvisited.pop().pid]) - found)
        found |= new
    return list(found)


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()  # which refuses if the id is another process's by now


def running(ids: Iterable[int]) -> Iterator[psutil.Process]:
    for each in ids:
        with suppress(psutil.NoSuchProcess):
            yield psutil.Process(each)


def main(parent_id: int, *ids: int) -> None:
    watched, looks = list(running(ids)), count()
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            if next(looks) % _LOOKS_BETWEEN_COUNTS == 0:  # once an environment has gone, its programs are nobody's
                watched = families(watched)
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    doomed = families(watched)
    psutil.wait_procs(doomed, _SECONDS_TO_CLOSE)
    kill(doomed)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
