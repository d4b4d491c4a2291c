"""Measures the share of each workload's time that goes on holding compiled code against eager torch.

    python benchmarks/checks.py [WORKLOAD ...]

Two runs differ by more than that share, so it is timed within one: each call that is held against eager, whole, and
the look at Python's state before every call. It exits with 1 if a share is over its limit.
"""

import sys
from collections import Counter
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

from rich import box
from rich.table import Table
from runs import show, use_cores, workload_file

import treadle
from engine.compiler.checked_program import CheckedProgram
from engine.compiler.python_state import PythonState

LIMIT = 0.02
WORKLOADS = "ppo-cartpole ppo-batched ppo-halfcheetah ppo-pong dqn-cartpole sac-pendulum her-bitflip"
TIMED = {
    "against eager": (CheckedProgram, "_checked"),
    "before each call": (PythonState, "changed_since"),
}


def timing(function, name, seconds):
    def timed(*arguments):
        start = perf_counter()
        result = function(*arguments)
        seconds[name] += perf_counter() - start
        return result

    return timed


def shares(workload):
    seconds = Counter()
    with ExitStack() as stack:
        for name, (owner, method) in TIMED.items():
            stack.enter_context(patch.object(owner, method, timing(getattr(owner, method), name, seconds)))
        scratch = stack.enter_context(TemporaryDirectory())
        result = treadle.train(workload_file(workload), "run.threads=1", out=scratch, progress=False)
    return [seconds[name] / result.train_seconds for name in TIMED]


def main():
    use_cores(1)
    table, met = Table("workload", *TIMED, "together", box=box.MARKDOWN), True
    for workload in sys.argv[1:] or WORKLOADS.split():
        shares(workload)  # fills the cache, since the compiler's seconds would flatter the share
        parts = shares(workload)
        table.add_row(workload, *(f"{share:.2%}" for share in (*parts, sum(parts))))
        met &= sum(parts) < LIMIT
    show(table)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
