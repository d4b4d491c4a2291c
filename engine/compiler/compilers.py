"""The two ways to compile a function of tensors.

Both lean on private parts of torch, which any release may change. So they are imported only when they are wanted,
where a failure means running eagerly.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from engine.data.columns import Columns

if TYPE_CHECKING:
    from engine.compiler.scan import Scan

Function = Callable[[Columns], Any]
Guard = Callable[[], AbstractContextManager[None]]

FIRST_CHECKS = 3
_LATER_CHECK, _CHECKS_APART = 256, 4


class MismatchError(ValueError):
    """Compiled code has given another result than eager torch."""


class PythonStateError(ValueError):
    """The function keeps state where compiled code cannot follow it. No result is wrong if it now runs eagerly."""


def next_check(calls: int) -> int:
    """The next call to hold against eager torch: each of the first three, and then 256, 1024, 4096 and so on."""
    return calls + 1 if calls < FIRST_CHECKS else max(_LATER_CHECK, calls * _CHECKS_APART)


def load_native() -> None:
    """Load the C++ backend now, so that the first step does not wait for it. A failure is reported when it is used."""
    with suppress(Exception):
        import_module("engine.compiler.scan")
        import_module("engine.compiler.native.building").probe()


def native_program(
    function: Function,
    example: Columns,
    guard: Guard,
    stat_names: Callable[[], Sequence[str]] = list,
    retries: bool = True,
) -> Function:
    from engine.compiler.checked_program import CheckedProgram

    return CheckedProgram(function, example, guard, stat_names, retries)


def native_scan(function: Function, columns: Columns, times: int, guard: Guard) -> "Scan":
    from engine.compiler.scan import Scan

    return Scan(function, columns, times, guard)


def cuda_graph(function: Function, example: Columns, device: torch.device, guard: Guard) -> Function:
    from engine.compiler.graph import Graph

    return Graph(function, example, device, guard)
