"""The program that a worker on this machine runs. Its arguments are its parent's import path, and descriptors."""

import fcntl
import json
import os
import pickle
import signal
import sys
import threading


def end_with_parent(lifeline: int) -> None:
    """Nothing is written to `lifeline`, and it closes when the parent ends, in whatever way."""
    if sys.platform == "linux":  # which then sends this group SIGIO, and so ends even a process stuck in native code
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    sys.path[:] = json.loads(sys.argv[1])
    lifeline, shared_memory, *own = descriptors = list(map(int, sys.argv[2:]))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    end_with_parent(lifeline)

    from engine.config.imports import loading_for_good
    from engine.signals import leave_to_parent

    leave_to_parent()
    with loading_for_good():  # this takes seconds, so the lifeline is first
        from engine.distributed.shared_memory import Memory, SharedMemoryLink
        from engine.distributed.worker import work

    link = SharedMemoryLink(*own)
    packet = link.receive(wait=True)
    assert packet is not None
    work(link, pickle.loads(packet.open()), Memory(shared_memory))  # the parent's own code; all later packets are data


if __name__ == "__main__":
    main()
