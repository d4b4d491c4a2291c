"""Refusing a store that would outgrow the machine's memory. The system hands pages out only as they are filled."""

from contextlib import suppress
from pathlib import Path

import psutil

from engine.errors import ConfigError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text(encoding="ascii")))
    return min(limits)


def check_replay_fits(rows: int, row_bytes: int, exact: bool = True) -> None:
    if rows * row_bytes > (limit := memory_limit()):
        raise ConfigError(
            f"replay.size is {rows:,}, which would take {'' if exact else 'over '}{rows * row_bytes / 1e9:,.1f} GB "
            f"({row_bytes:,} bytes a transition{'' if exact else ' for its index alone'}), and this machine has "
            f"{limit / 1e9:,.1f} GB of memory. Lower it."
        )
