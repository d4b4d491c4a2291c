"""Refusing a store that would outgrow the machine's memory, or a device's."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from engine.errors import ConfigError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text(encoding="ascii")))
    return min(limits)


def check_replay_fits(rows: int, row_bytes: int, exact: bool = True) -> None:
    """By arithmetic, since the system hands pages out only as they are filled."""
    if rows * row_bytes > (limit := memory_limit()):
        raise ConfigError(
            f"replay.size is {rows:,}, which would take {'' if exact else 'over '}{rows * row_bytes / 1e9:,.1f} GB "
            f"({row_bytes:,} bytes a transition{'' if exact else ' for its index alone'}), and this machine has "
            f"{limit / 1e9:,.1f} GB of memory. Lower it."
        )


@contextmanager
def room_on(device: torch.device, size: int) -> Iterator[None]:
    """Around allocations that bring replay to `size` bytes there. A device gives the memory at once, or refuses."""
    try:
        yield
    except RuntimeError as error:  # only CUDA has a class of its own for this
        raise ConfigError(
            f"Replay needs {size / 1e9:,.1f} GB on {device}, which has no room for that. Set replay.device=cpu to keep "
            "it on the host, or lower replay.size."
        ) from error
