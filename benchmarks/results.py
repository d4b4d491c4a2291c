"""Trains the presets of the manual's results table, and prints it.

    python benchmarks/results.py [PRESET ...] [--seeds 3] [--jobs 2] [--out runs/results]

The same command goes on where it stopped. `treadle plot runs/results/PRESET` draws a row's curve.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median

from rich import box
from rich.table import Table
from runs import show

from treadle import load_config
from treadle.experiments.trials import check_is_same_run, result_of

# The steps and the return that the RL Baselines3 Zoo publishes for the same algorithm and task.
PUBLISHED = {
    "ppo-cartpole": (100_000, 500),
    "dqn-cartpole": (50_000, 500),
    "dqn-acrobot": (100_000, -77),
    "sac-pendulum": (20_000, -157),
    "ppo-lunarlander": (1_000_000, 242),
    "sac-mountaincar": (50_000, 94.7),
    "ppo-hopper": (1_000_000, 2_410),
    "ppo-halfcheetah": (1_000_000, 5_819),
}


def trained(preset, seed, out):
    cfg = load_config(preset, f"run.env_steps={PUBLISHED[preset][0]}", "eval.episodes=100", seed=seed)
    check_is_same_run(cfg, run_dir := out / preset / f"seed-{seed}")
    return result_of(cfg, run_dir, progress=False)


def add_row(table, preset, results):
    steps, published = PUBLISHED[preset]
    returns = [result.get("eval_return", float("nan")) for result in results]
    figures = [f"{each:,.{0 if abs(each) >= 1000 else 1}f}" for each in (*returns, fmean(returns), published)]
    seconds = median(result.get("train_seconds", 0) for result in results)
    verdict = "yes" if fmean(returns) >= published else "no"
    table.add_row(preset, f"{steps:,}", "; ".join(figures[:-2]), *figures[-2:], verdict, f"{seconds:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", metavar="PRESET", help=f"any of {', '.join(PUBLISHED)}; by default all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    arguments = parser.parse_args()
    if min(arguments.seeds, arguments.jobs) < 1 or not set(arguments.presets) <= set(PUBLISHED):
        parser.error(f"choose presets among {', '.join(PUBLISHED)}, and 1 or more seeds and jobs")
    table = Table("preset", "steps", "returns", "mean", "RL Zoo", "reached", "train s", box=box.MARKDOWN)
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        running = {
            preset: [pool.submit(trained, preset, seed, arguments.out) for seed in range(arguments.seeds)]
            for preset in dict.fromkeys(arguments.presets or PUBLISHED)
        }
        for preset, runs in running.items():
            add_row(table, preset, [run.result() for run in runs])
    show(table)


if __name__ == "__main__":
    main()
