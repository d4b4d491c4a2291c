"""A worker inside a Ray actor. The program runs in a thread, and the actor's methods carry its packets."""

import os
import queue
import sys
import threading
from collections.abc import Mapping, Sequence

from engine.distributed.assignment import Assignment
from engine.distributed.transport import Packet
from engine.environ import restore_environment


class WorkerActor:
    """`import_path` and `folder` are the lead's, if this is its machine. Otherwise Ray has brought a copy."""

    def __init__(
        self,
        assignment: Assignment,
        environment: Mapping[str, str | None],
        import_path: Sequence[str] | None,
        folder: str | None,
    ) -> None:
        from engine.distributed.worker import work

        restore_environment(environment)
        if import_path is not None and folder is not None:
            sys.path[:] = import_path
            os.chdir(folder)
        self._link = _Mailbox()
        self._thread = threading.Thread(target=work, args=(self._link, assignment), daemon=True)
        self._thread.start()

    def deliver(self, number: int, packet: Packet) -> None:
        self._link.deliver(number, packet)

    def fetch(self) -> list[Packet]:
        """All that the worker has sent since the last call, once there is anything."""
        packets = [self._link.outgoing.get()]
        while not self._link.outgoing.empty():
            packets.append(self._link.outgoing.get())
        return packets

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)


class _Mailbox:
    """Calls on a threaded actor may overtake each other, so packets are numbered."""

    def __init__(self) -> None:
        self.outgoing: queue.SimpleQueue[Packet] = queue.SimpleQueue()
        self._incoming: dict[int, Packet] = {}
        self._next = 0
        self._arrival = threading.Condition()

    def deliver(self, number: int, packet: Packet) -> None:
        with self._arrival:
            self._incoming[number] = packet.copy()
            self._arrival.notify()

    def send(self, packet: Packet) -> None:
        self.outgoing.put(packet.copy())

    def receive(self, wait: bool) -> Packet | None:
        with self._arrival:
            if not self._arrival.wait_for(lambda: self._next in self._incoming, None if wait else 0):
                return None
            self._next += 1
            return self._incoming.pop(self._next - 1)
