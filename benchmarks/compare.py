"""Times Treadle, Stable-Baselines3 (SB3) and SBX on the same work, in turns, on one core. Run it on a quiet machine.

    python benchmarks/compare.py [WORKLOAD ...] [--repeats 3] [--sbx PYTHON]

It exits with 1 if a ratio misses its target, or if the sides did different amounts of work.
"""

import argparse
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from rich import box
from rich.table import Table
from runs import HERE, TREADLE, show, timed, use_cores, workload_file

# How many times as fast as each peer Treadle should be.
TARGETS = {
    "ppo-cartpole": {"SB3": 5.0},
    "dqn-cartpole": {"SB3": 2.5},
    "her-bitflip": {"SB3": 3.0},
    "sac-pendulum": {"SB3": 1.0, "SBX": 1.0},
}
COMPILING = ("Treadle", "SBX")


def measure(workload, commands, repeats):
    """Each side's first run with empty caches, if it compiles, and then its runs with warm ones."""
    sides = ["Treadle", *TARGETS[workload]]

    def run(side, seed):
        command = [*commands[side], workload_file(workload), f"seed={seed}"]
        return timed(f"{workload}, {side}, seed {seed}", command, scratch)

    with TemporaryDirectory() as scratch:
        cold = {side: run(side, 0) for side in sides if side in COMPILING}
        turns = [{side: run(side, seed) for side in sides} for seed in range(repeats)]
    work = {(result["env_steps"], result["updates"]) for turn in turns for result in turn.values()}
    if len(work) > 1:
        sys.exit(f"The runs of {workload} differ in (steps, updates): {sorted(work)}")
    return cold, {side: [turn[side] for turn in turns] for side in sides}


def add_rows(table, workload, cold, runs):
    """Returns whether the workload meets its targets."""
    train = {side: median(result["train_seconds"] for result in runs[side]) for side in runs}
    targets, ratios = TARGETS[workload], {side: train[side] / train["Treadle"] for side in runs}
    for side, results in runs.items():
        table.add_row(
            "" if side in targets else workload,
            side,
            f"{train[side]:.1f}",
            f"{ratios[side]:.2f} (target {targets[side]:g})" if side in targets else "",
            f"{median(result['command_seconds'] - result['train_seconds'] for result in results):.1f}",
            f"{median(result['command_seconds'] for result in results):.1f}",
            f"{cold[side]['command_seconds']:.1f}" if side in cold else "",
            ", ".join(f"{result['eval_return']:.3g}" for result in results),
        )
    return all(ratios[side] >= target for side, target in targets.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--repeats", type=int, default=3, help="seeds for each side; the median counts")
    parser.add_argument("--sbx", metavar="PYTHON", help="an interpreter that has sbx-rl and Treadle")
    arguments = parser.parse_args()
    workloads = arguments.workloads or list(TARGETS)
    if arguments.repeats < 1 or not set(arguments.workloads) <= set(TARGETS):
        parser.error(f"choose workloads among {', '.join(TARGETS)}, and 1 or more repeats")
    if not arguments.sbx and any("SBX" in TARGETS[name] for name in workloads):
        parser.error("these workloads are also timed on SBX, so give --sbx; `make benchmark` sets that up")
    if find_spec("stable_baselines3") is None:
        sys.exit("Stable-Baselines3 is missing. In the checkout, run: pip install '.[benchmark]'")
    peer = str(HERE / "sb3.py")
    commands = {"Treadle": TREADLE, "SB3": [sys.executable, peer, "stable_baselines3"]}
    if arguments.sbx:
        commands["SBX"] = [str(Path(arguments.sbx).absolute()), peer, "sbx"]
    use_cores(1)
    headings = (
        "workload",
        "",
        "train s",
        "ratio",
        "start-up and evaluation s",
        "command s",
        "cold command s",
        "returns",
    )
    table = Table(*headings, box=box.MARKDOWN)
    met = [add_rows(table, name, *measure(name, commands, arguments.repeats)) for name in workloads]
    show(table)
    print(", ".join(f"{package} {version(package)}" for package in ("treadle", "stable-baselines3", "torch")))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
