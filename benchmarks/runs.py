"""One timed run of a benchmark, in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from time import perf_counter

from rich.console import Console

from engine.distributed.transport import thread_limits

HERE = Path(__file__).resolve().parent
_CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
TREADLE = [sys.executable, "-m", "treadle", "train", "--json"]


def workload_file(name):
    return str(HERE / "workloads" / f"{name}.yaml")


def timed(label, command, scratch, threads=1, **environment):
    """The JSON that the command prints last. `scratch` holds its compile caches and run folders."""
    caches = {"TREADLE_CACHE_DIR": f"{scratch}/treadle", "NUMBA_CACHE_DIR": f"{scratch}/numba"}
    caches |= {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/jax", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    environment = {**os.environ, **thread_limits(threads), **caches, "TMPDIR": scratch, **environment}
    environment["PYTHONPATH"] = os.pathsep.join([str(HERE), str(HERE.parent)])  # the parts here, and this checkout
    start = perf_counter()
    done = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True)
    seconds = perf_counter() - start
    if done.returncode:
        sys.exit(f"{label} failed:\n{done.stderr}")
    result = {**json.loads(done.stdout.splitlines()[-1]), "command_seconds": seconds}
    print(f"{label}: {result['train_seconds']:.1f} s of {seconds:.1f} s", file=sys.stderr)
    return result


def use_cores(count):
    """For this process and all that it starts."""
    if _CORES:
        os.sched_setaffinity(0, _CORES[:count])


def show(table):
    Console(width=160, highlight=False).print(table)
