"""A function that treats each row alone, compiled for any number of rows."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from engine.data.columns import Columns, concatenate, leaves, row_count, select, take
from engine.data.transfers import opened, to_host
from policies.core.built import BuiltPolicy
from policies.execution.compiled import Compiled

_FEW_ROWS, _MANY_ROWS, _BLOCK_BYTES = 64, 512, 2**19  # a block, and what a network makes of it, stay in the cache


def is_blocked(policy: BuiltPolicy, name: str) -> bool:
    """Eager torch and a device are faster on all the rows at once."""
    return policy.device.type == "cpu" and policy.compile_plan.allows(name)


def in_blocks(
    policy: BuiltPolicy, name: str, function: Callable[..., Any], rows: Columns, *static: Hashable
) -> Columns:
    """`function(policy, *static, rows)` as arrays. Blocks of two sizes serve all counts, so little is compiled."""
    if not is_blocked(policy, name):
        return to_host(function(policy, *static, policy.on_device(rows)))
    if name not in policy.compiled_functions:
        policy.compiled_functions[name] = Compiled(partial(function, policy), policy.compile_plan, name)
    compiled, rows, count = policy.compiled_functions[name], opened(rows), row_count(rows)
    fitting = max(_BLOCK_BYTES * count // sum(column.nbytes for _, column in leaves(rows)), 1)
    size = min(_MANY_ROWS if count > 2 * _FEW_ROWS else _FEW_ROWS, 2 ** (fitting.bit_length() - 1))
    results = []
    for start in range(0, count, size):
        fits = start + size <= count  # the last block is filled up from the first rows
        block = select(rows, slice(start, start + size)) if fits else take(rows, np.arange(start, start + size) % count)
        results.append(compiled(block, *static))
    return select(concatenate(results), slice(count))
