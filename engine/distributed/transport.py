"""What the driver and its workers need from the way that messages travel."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from engine.data.batch import as_array
from engine.data.trees import join_tree, split_tree


class Packet(NamedTuple):
    """A tree of values on a named channel. Its version is the number of updates that the weights behind it had."""

    channel: str
    version: int
    structure: Any
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, channel: str, tree: Any = None, version: int = 0) -> "Packet":
        structure, arrays = split_tree(tree, channel, "send")
        return cls(channel, version, structure, {name: as_array(array) for name, array in arrays.items()})

    def open(self) -> Any:
        return join_tree(self.structure, self.arrays)

    def copy(self) -> "Packet":
        return self._replace(arrays={name: array.copy() for name, array in self.arrays.items()})


class WorkerLostError(Exception):
    """The process at the other end is gone. The message says how it went."""


class Link(Protocol):
    """One end of a connection. Packets arrive whole, in order and as copies, or not at all."""

    def send(self, packet: Packet) -> None:
        """Never waits for the other end, and does nothing if that is gone."""

    def receive(self, wait: bool) -> Packet | None:
        """The next packet; None if there is none yet and `wait` is false. Raises WorkerLostError."""


class WorkerLink(Link, Protocol):
    """The driver's end."""

    where: str  # for messages

    def close(self, patience: float) -> None:
        """End the worker, by force if it is still there after `patience` seconds."""


class Cluster(Protocol):
    """Where workers run."""

    address: str  # of this machine, as the workers reach it

    def start(self, assignment: Any) -> WorkerLink: ...

    def wait(self, links: Sequence[Any], timeout: float) -> list[WorkerLink]:
        """Those links on which `receive` has a packet or a loss to report, as soon as there are any."""

    def close(self) -> None: ...


def thread_limits(threads: int) -> dict[str, str]:
    """Each of these libraries would otherwise size a pool to the whole machine, in every process."""
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
    return dict.fromkeys(names, str(threads))
