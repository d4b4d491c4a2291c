"""Refusing what would outgrow the machine's memory, or a device's."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from engine.errors import ConfigError

if TYPE_CHECKING:  # a config's sizes are checked before torch is imported
    import torch

_TORCH_SAYS = ("DefaultCPUAllocator", "out of memory", "Storage size calculation overflowed")
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text(encoding="ascii")))
    if hasattr(psutil, "RLIMIT_DATA"):  # as `ulimit` and some schedulers set
        own = [psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_DATA, psutil.RLIMIT_AS)]
        limits += [each for each in own if each > 0]
    return min(limits)


def gigabytes(size: int) -> str:
    return f"{Decimal(size) / 10**9:{',.1f' if size < 10**18 else '.1e'}} GB"  # a float could overflow


def is_lack_of_memory(error: BaseException) -> bool:
    """On the CPU, torch has no class for it."""
    is_torchs = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _TORCH_SAYS)
    return is_torchs or isinstance(error, MemoryError)


def check_replay_fits(rows: int, row_bytes: int, exact: bool = True) -> None:
    """By arithmetic, since the system hands pages out only as they are filled."""
    if rows * row_bytes > (limit := memory_limit()):
        raise ConfigError(
            f"replay.size is {rows:,}, which would take {'' if exact else 'over '}{gigabytes(rows * row_bytes)} "
            f"({row_bytes:,} bytes a transition{'' if exact else ' for its index alone'}), and this machine has "
            f"{gigabytes(limit)} of memory. Lower it."
        )


@contextmanager
def room_on(device: "torch.device", size: int) -> Iterator[None]:
    """Around allocations that bring replay to `size` bytes there. A device gives the memory at once, or refuses."""
    try:
        yield
    except RuntimeError as error:  # only CUDA has a class of its own for this
        raise ConfigError(
            f"Replay needs {size / 1e9:,.1f} GB on {device}, which has no room for that. Set replay.device=cpu to keep "
            "it on the host, or lower replay.size."
        ) from error
