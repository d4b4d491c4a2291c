"""Times runs in roles against a baseline, in turns, on two cores. Run it on a quiet machine.

    python benchmarks/scaling.py [WORKLOAD ...] [--repeats 3] [--rllib PYTHON]

It exits with 1 if a ratio misses its target.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from rich import box
from rich.table import Table
from runs import HERE, TREADLE, show, timed, use_cores, workload_file

from engine.distributed.ray_connection import PRIVATE_RAY
from treadle import load_config

# For each workload: the number of collectors to time, the baseline's, and the target for the ratio of their speeds.
CASES = {"dqn-balanced": (1, 0, 1.6), "dqn-waiting": (8, 1, 6.0), "impala-cartpole": (2, "RLlib", 3.0)}


def name_of(side):
    return {0: "one process", 1: "1 collector", "RLlib": "RLlib"}.get(side, f"{side} collectors")


def run(workload, side, seed, scratch, rllib, *settings):
    label = f"{workload}, {name_of(side)}, seed {seed}"
    if side == "RLlib":
        cfg = json.dumps(load_config(workload_file(workload), seed=seed))
        return timed(label, [rllib, str(HERE / "rllib_impala.py"), cfg], scratch, **PRIVATE_RAY)
    command = [*TREADLE, workload_file(workload), f"seed={seed}", f"run.collectors={side}", *settings]
    result = timed(label, command, scratch)
    rows = map(json.loads, Path(result["run_dir"], "metrics.jsonl").read_text().splitlines())
    returns = [row["collect/return"] for row in rows if "collect/return" in row]
    return {**result, "collect_return": median(returns[-10:])}


def add_rows(table, workload, repeats, rllib):
    """Returns whether the workload meets its target."""
    *sides, target = CASES[workload]
    with TemporaryDirectory() as scratch:
        run(workload, sides[0], 0, scratch, rllib, "run.env_steps=3000")  # fills the compile caches
        turns = [[run(workload, side, seed, scratch, rllib) for side in sides] for seed in range(repeats)]
    by_side = list(zip(*turns, strict=True))
    speeds = [median(each["env_steps"] / each["train_seconds"] for each in results) for results in by_side]
    ratio = speeds[0] / speeds[1]
    notes = [(workload, f"{ratio:.2f} (target {target:g})"), ("", "")]
    for side, speed, results, (title, verdict) in zip(sides, speeds, by_side, notes, strict=True):
        returns = ", ".join(f"{each['collect_return']:.0f}" for each in results)
        table.add_row(title, name_of(side), f"{speed:,.0f}", verdict, returns)
    return ratio >= target


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--repeats", type=int, default=3, help="seeds for each side; the median counts")
    parser.add_argument("--rllib", type=Path, metavar="PYTHON", help="the Python of an environment with ray[rllib]")
    arguments = parser.parse_args()
    workloads = arguments.workloads or list(CASES)
    if arguments.repeats < 1 or not set(workloads) <= set(CASES):
        parser.error(f"choose workloads among {', '.join(CASES)}, and 1 or more repeats")
    if "impala-cartpole" in workloads and arguments.rllib is None:
        parser.error("impala-cartpole needs --rllib. `make benchmark-roles` sets that up")
    use_cores(2)
    table = Table("workload", "", "steps/s", "ratio", "last training returns", box=box.MARKDOWN)
    rllib = arguments.rllib and str(arguments.rllib.absolute())
    met = [add_rows(table, name, arguments.repeats, rllib) for name in workloads]
    show(table)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
