"""Times Treadle and Stable-Baselines3 (SB3) on the same work, in turns, on one core. Run it on a quiet machine.

    python benchmarks/compare.py [WORKLOAD ...] [--repeats 3]

It exits with 1 if a ratio misses its target, or if the two sides did different amounts of work.
"""

import argparse
import sys
from importlib.metadata import version
from importlib.util import find_spec
from statistics import median
from tempfile import TemporaryDirectory

from rich import box
from rich.table import Table
from runs import HERE, TREADLE, show, timed, use_cores, workload_file

TARGETS = {"ppo-cartpole": 5.0, "dqn-cartpole": 2.5, "her-bitflip": 3.0}
COMMANDS = {"Treadle": TREADLE, "SB3": [sys.executable, str(HERE / "sb3.py")]}


def run(side, workload, seed, scratch):
    command = [*COMMANDS[side], workload_file(workload), f"seed={seed}"]
    return timed(f"{workload}, {side}, seed {seed}", command, scratch)


def measure(workload, repeats):
    with TemporaryDirectory() as scratch:
        cold = run("Treadle", workload, 0, scratch)
        turns = [{side: run(side, workload, seed, scratch) for side in COMMANDS} for seed in range(repeats)]
    work = {(result["env_steps"], result["updates"]) for turn in turns for result in turn.values()}
    if len(work) > 1:
        sys.exit(f"The runs of {workload} differ in (steps, updates): {sorted(work)}")
    return cold, {side: [turn[side] for turn in turns] for side in COMMANDS}


def add_rows(table, workload, cold, runs):
    """Returns whether the workload meets its target."""
    train = {side: median(result["train_seconds"] for result in runs[side]) for side in runs}
    ratio = train["SB3"] / train["Treadle"]
    for side, results in runs.items():
        ours = side == "Treadle"
        table.add_row(
            workload if ours else "",
            side,
            f"{train[side]:.1f}",
            f"{ratio:.2f} (target {TARGETS[workload]:g})" if ours else "",
            f"{median(result['command_seconds'] - result['train_seconds'] for result in results):.1f}",
            f"{median(result['command_seconds'] for result in results):.1f}",
            f"{cold['command_seconds']:.1f}" if ours else "",
            ", ".join(f"{result['eval_return']:.3g}" for result in results),
        )
    return ratio >= TARGETS[workload]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--repeats", type=int, default=3, help="seeds for each side; the median counts")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or not set(arguments.workloads) <= set(TARGETS):
        parser.error(f"choose workloads among {', '.join(TARGETS)}, and 1 or more repeats")
    if find_spec("stable_baselines3") is None:
        sys.exit("Stable-Baselines3 is missing. In the checkout, run: pip install '.[benchmark]'")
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
    met = [add_rows(table, name, *measure(name, arguments.repeats)) for name in arguments.workloads or TARGETS]
    show(table)
    print(", ".join(f"{package} {version(package)}" for package in ("treadle", "stable-baselines3", "torch")))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
