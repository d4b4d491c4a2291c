"""Measures the share of each workload's time that goes on holding compiled code against eager torch.

    python benchmarks/checks.py [WORKLOAD ...]

Two runs differ by more than that share, so it is timed within one: all that a check adds to the compiled call that the
run makes anyway, and the look at Python's state before every call. It exits with 1 if a share is over its limit.
"""

import sys
from collections import Counter
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

from rich import box
from rich.table import Table
from runs import show, use_cores, workload_file

import treadle
from engine.compiler.checked_program import CheckedProgram
from engine.compiler.native.program import Program
from engine.compiler.python_state import PythonState

LIMIT = 0.02
WORKLOADS = "ppo-cartpole ppo-batched ppo-halfcheetah ppo-pong dqn-cartpole sac-pendulum her-bitflip"
PARTS = ("against eager", "before each call")


def timed(owner, method, seconds, running, counts=lambda: True):
    """A patch that adds up the method's time under its name, and keeps its name in `running` meanwhile."""
    function = getattr(owner, method)

    def wrapper(*arguments):
        running.append(method)
        start = perf_counter()
        try:
            return function(*arguments)
        finally:
            taken = perf_counter() - start  # before the bookkeeping, which takes longer than the shortest method
            running.pop()
            seconds[method] += taken * counts()

    return patch.object(owner, method, wrapper)


def shares(workload):
    seconds = Counter()
    running = []
    with (
        timed(CheckedProgram, "vetted", seconds, running),  # whose checks throw their compiled call away
        timed(CheckedProgram, "_checked", seconds, running),
        timed(Program, "__call__", seconds, running, lambda: running == ["_checked"]),
        timed(PythonState, "changed_since", seconds, running),
        TemporaryDirectory() as scratch,
    ):
        result = treadle.train(workload_file(workload), "run.threads=1", out=scratch, progress=False)
    parts = seconds["_checked"] - seconds["__call__"], seconds["changed_since"]
    return [part / result.train_seconds for part in parts]


def main():
    use_cores(1)
    table, met = Table("workload", *PARTS, "together", box=box.MARKDOWN), True
    for workload in sys.argv[1:] or WORKLOADS.split():
        shares(workload)  # fills the cache, since the compiler's seconds would flatter the share
        parts = shares(workload)
        table.add_row(workload, *(f"{share:.2%}" for share in (*parts, sum(parts))))
        met &= sum(parts) < LIMIT
    show(table)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
