"""Times Treadle's presets, and Stable-Baselines3 with the RL Zoo's settings, until each has solved its task.

    python benchmarks/solving.py [TASK ...] [--repeats 3]

The two sides do different work here. Both are evaluated at the same steps, which is not timed, on one core.
"""

import argparse
import math
import sys
from statistics import median
from tempfile import TemporaryDirectory

from rich import box
from rich.table import Table
from runs import HERE, TREADLE, show, timed, use_cores

from treadle import load_config

# Treadle's preset, the mean return that counts as solved, and the steps between evaluations.
TASKS = {
    "cartpole": ("ppo-cartpole", 475, 2048),
    "acrobot": ("dqn-acrobot", -100, 2000),
    "pendulum": ("sac-pendulum", -200, 500),
    "bitflip": ("dqn-her-bitflip", -7, 1000),
}


def add_rows(table, name, repeats):
    preset, solved, every = TASKS[name]
    settings = [f"eval.stop_value={solved}", f"eval.every={every}", "eval.episodes=20", "eval.num_envs=20"]
    peer = [sys.executable, str(HERE / "sb3.py"), "stable_baselines3", str(HERE / "zoo" / f"{name}.yaml")]
    commands = {"Treadle": [*TREADLE, preset], "SB3": peer}

    def run(side, seed):
        result = timed(f"{name}, {side}, seed {seed}", [*commands[side], *settings, f"seed={seed}"], scratch)
        finished = result["env_steps"] >= load_config(commands[side][-1]).run.env_steps
        return math.inf if finished else result["train_seconds"], result["env_steps"]

    with TemporaryDirectory() as scratch:
        run("Treadle", 0)  # fills the compile caches
        turns = [{side: run(side, seed) for side in commands} for seed in range(repeats)]
    seconds = {side: median(turn[side][0] for turn in turns) for side in commands}
    for side in commands:
        steps = ", ".join("unsolved" if math.isinf(turn[side][0]) else f"{turn[side][1]:,}" for turn in turns)
        ratio = f"{seconds[side] / seconds['Treadle']:.1f}" if side != "Treadle" else ""
        table.add_row(f"{name}, {solved}" if side == "Treadle" else "", side, f"{seconds[side]:.1f}", ratio, steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; by default all")
    parser.add_argument("--repeats", type=int, default=3, help="seeds for each side; the median counts")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or not set(arguments.tasks) <= set(TASKS):
        parser.error(f"choose tasks among {', '.join(TASKS)}, and 1 or more repeats")
    use_cores(1)
    table = Table("task", "", "train s", "ratio", "steps", box=box.MARKDOWN)
    for name in arguments.tasks or TASKS:
        add_rows(table, name, arguments.repeats)
    show(table)


if __name__ == "__main__":
    main()
