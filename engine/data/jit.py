"""Compiling small array loops with numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


def kernel(function: Kernel) -> Kernel:
    """Kernels that call each other must share a file: numba's cache notices changes to a kernel's own file only."""
    try:
        return cast(Kernel, numba.njit(cache=True)(function))
    except RuntimeError:  # no folder for the cache is writable
        return cast(Kernel, numba.njit(function))


def load_numba() -> None:
    """Have numba set itself up now, so that the first kernel's call does not wait for it."""
    numba.core.registry.cpu_target.target_context.refresh()
