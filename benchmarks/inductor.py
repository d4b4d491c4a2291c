"""Times one update of each workload under Treadle's compiler, under TorchInductor, and in eager torch.

    python benchmarks/inductor.py [WORKLOAD ...]

Inductor gets the whole update as one graph: the losses, their gradients, clipping, Adam and the target's move. Each
side runs twice in processes of its own, first with an empty cache and then with a warm one.
"""

import json
import sys
from functools import partial
from tempfile import TemporaryDirectory
from time import perf_counter
from timeit import repeat
from unittest.mock import patch

import torch
from rich import box
from rich.table import Table
from runs import HERE, show, timed, use_cores, workload_file
from torch.fx.experimental.proxy_tensor import make_fx

import treadle
from engine.compiler.native.program import Program
from engine.data.batch import to_arrays, to_tensors
from engine.data.columns import Columns, leaves, nest
from policies.execution.policy_updater import PolicyUpdater

WORKLOADS = "ppo-cartpole dqn-cartpole sac-pendulum"
CALLS = 100


class ReachedError(Exception):
    """It carries a run's first update out of the run."""


def first_update(workload):
    """The update as a function of columns, and its batch."""

    def stop(updater, batch):
        raise ReachedError(partial(updater._update, updater._due()), batch)

    with TemporaryDirectory() as scratch, patch.object(PolicyUpdater, "update", stop):
        try:
            treadle.train(workload_file(workload), "run.compile=false", "run.threads=1", out=scratch, progress=False)
        except ReachedError as reached:
            return reached.args


def with_inductor(update, batch, cpp_wrapper):
    """Dynamo cannot follow `autograd.grad`, so the graph is traced first. Inductor has no kernel for a list's norms."""
    paths, columns = zip(*leaves(batch), strict=True)
    norms = {torch.ops.aten._foreach_norm.Scalar: lambda tensors, *_: [each.norm() for each in tensors]}
    graph = make_fx(lambda *given: update(nest(zip(paths, given, strict=True))), norms)(*columns)
    compiled = torch.compile(graph, fullgraph=True, options={"cpp_wrapper": cpp_wrapper})
    return partial(torch.no_grad()(compiled), *columns)


SIDES = {
    "Treadle": lambda update, batch: partial(Program(update, batch), to_arrays(batch)),
    "Inductor": partial(with_inductor, cpp_wrapper=False),
    "Inductor, C++ wrapper": partial(with_inductor, cpp_wrapper=True),
    "eager": lambda update, batch: lambda: update(Columns(batch)),
}


def measure(side, workload):
    update, batch = first_update(workload)
    torch.set_flush_denormal(True)
    start = perf_counter()
    call = SIDES[side](update, to_tensors(batch))
    call()
    ready = perf_counter() - start
    print(json.dumps({"ready_seconds": ready, "train_seconds": min(repeat(call, number=CALLS, repeat=7))}))


def main():
    use_cores(1)
    table = Table("workload", "", "µs an update", "ratio", "ready, cold s", "ready, warm s", box=box.MARKDOWN)
    for workload in sys.argv[1:] or WORKLOADS.split():
        own = None
        for side in SIDES:
            with TemporaryDirectory() as scratch:
                command = [sys.executable, HERE / "inductor.py", "--side", side, workload]
                cache = {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor"}
                cold, warm = (timed(f"{workload}, {side}", command, scratch, **cache) for _ in range(2))
            micros = min(cold["train_seconds"], warm["train_seconds"]) / CALLS * 1e6
            own = own or micros
            ready = (f"{each['ready_seconds']:.1f}" for each in (cold, warm))
            table.add_row(workload, side, f"{micros:.0f}", f"{micros / own:.2f}", *ready)
    show(table)


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--side"] else main()
