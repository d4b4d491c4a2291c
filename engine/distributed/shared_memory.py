"""Packets between two processes of one machine. The data goes through shared memory, and a pipe says where it is.

The memory is a file with no name, so it goes with the last process that holds it. A notice is written after its packet
and is too short to be split, so a writer that is killed leaves nothing half-sent, and there is no lock to leave held.
"""

import json
import math
import mmap
import os
import select
import struct
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from engine.distributed.transport import Packet, WorkerLostError
from engine.errors import TreadleError

_NOTICE = struct.Struct("<QQQ")  # a slot's offset, then the lengths of its header and of all its content
_ALIGNMENT = 64
_FREE, _FULL = 0, 1  # a slot's first byte


def new_memory() -> int:
    """The descriptor of an empty piece of shared memory."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("treadle")
    descriptor, path = tempfile.mkstemp(prefix="treadle-memory-")  # on macOS, and in conda's Python
    Path(path).unlink()
    return descriptor


class Memory:
    """A map of shared memory that can grow. Arrays made from an earlier map stay good."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._bytes = np.zeros(0, np.uint8)

    def extend(self, size: int) -> int:
        """Add zeroed bytes and return their offset. They are written, so that a lack of room is an error here."""
        start = end = os.fstat(self.descriptor).st_size
        try:
            while end < start + size:
                end += os.pwrite(self.descriptor, bytes(min(start + size - end, 1 << 24)), end)
        except OSError as error:
            raise TreadleError(
                f"Cannot reserve {size:,} bytes of shared memory ({error.strerror}). "
                "Lower run.queue, or the size of a rollout."
            ) from None
        return start

    def view(self, offset: int, size: int) -> np.ndarray:
        if offset + size > len(self._bytes):
            self._bytes = np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)
        return self._bytes[offset : offset + size]

    def close(self) -> None:
        self._bytes = np.zeros(0, np.uint8)
        os.close(self.descriptor)


def lay_out(sizes: Sequence[int]) -> list[int]:
    """Aligned offsets for blocks of these sizes, and then their end."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + math.ceil(size / _ALIGNMENT) * _ALIGNMENT)
    return offsets


class SharedMemoryLink:
    """Owns its four descriptors. There are as many slots as packets were ever unread at once."""

    def __init__(self, notices_in: int, memory_in: int, notices_out: int, memory_out: int) -> None:
        self._notices_in, self._notices_out = notices_in, notices_out
        self._inbox, self._outbox = Memory(memory_in), Memory(memory_out)
        self._slots: list[tuple[int, int]] = []  # offset and size
        self._arrivals = select.poll()
        self._arrivals.register(notices_in, select.POLLIN)

    def fileno(self) -> int:
        return self._notices_in

    def send(self, packet: Packet) -> None:
        arrays = packet.arrays
        offsets = lay_out([array.nbytes for array in arrays.values()])
        table = [(name, a.dtype.str, a.shape, at) for (name, a), at in zip(arrays.items(), offsets, strict=False)]
        header = json.dumps([packet.channel, packet.version, packet.structure, table]).encode()
        size = offsets[-1] + len(header)
        slot = self._claim(size)
        content = self._outbox.view(slot + _ALIGNMENT, size)
        for array, offset in zip(arrays.values(), offsets, strict=False):
            np.ndarray(array.shape, array.dtype, content, offset)[...] = array
        content[offsets[-1] :] = np.frombuffer(header, np.uint8)
        with suppress(BrokenPipeError):
            os.write(self._notices_out, _NOTICE.pack(slot, len(header), size))

    def receive(self, wait: bool) -> Packet | None:
        if not wait and not self._arrivals.poll(0):
            return None
        notice = os.read(self._notices_in, _NOTICE.size)
        if not notice:
            raise WorkerLostError("ended")
        slot, header_size, size = _NOTICE.unpack(notice)
        shared = self._inbox.view(slot, _ALIGNMENT + size)
        content = shared[_ALIGNMENT:].copy()
        shared[0] = _FREE
        channel, version, structure, table = json.loads(content[size - header_size :].tobytes())
        arrays = {name: np.ndarray(shape, dtype, content, offset) for name, dtype, shape, offset in table}
        return Packet(channel, version, structure, arrays)

    def release(self) -> None:
        os.close(self._notices_in)
        os.close(self._notices_out)
        self._inbox.close()
        self._outbox.close()

    def _claim(self, size: int) -> int:
        for slot, room in self._slots:
            if room >= size and self._outbox.view(slot, 1)[0] == _FREE:
                break
        else:
            room = lay_out([size + size // 4 + mmap.PAGESIZE])[-1]  # the next packet may be a little larger
            slot = self._outbox.extend(_ALIGNMENT + room)
            self._slots = sorted([*self._slots, (slot, room)], key=lambda each: each[1])
        self._outbox.view(slot, 1)[0] = _FULL
        return slot
