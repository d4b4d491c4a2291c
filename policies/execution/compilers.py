"""The two ways to compile a function of tensors.

Both lean on private parts of torch, which any release may change. So they are imported only when they are wanted,
where a failure means running eagerly.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from engine.data.columns import Columns

Function = Callable[[Columns], Any]
Guard = Callable[[], AbstractContextManager[None]]


def native_program(function: Function, example: Columns) -> Function:
    from policies.execution.native.program import Program

    return Program(function, example)


def cuda_graph(function: Function, example: Columns, device: torch.device, guard: Guard) -> Function:
    from policies.execution.graph import Graph

    return Graph(function, example, device, guard)
