"""Trains the rows of the manual's results table, and keeps each one's curves in a small file.

    python benchmarks/results.py [ROW ...] [--jobs 2] [--out runs/results]

The same command goes on where it stopped. `results_page.py` then draws the table and the plots from those files.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from scores import CURVES, FIRST_SEED, ROWS

from engine.signals import end_with_parent
from treadle import load_config
from treadle.experiments.curves import curve
from treadle.experiments.trials import check_is_same_run, result_of
from treadle.inference.saved import evaluate_run

POINTS, EPISODES_A_POINT = 10, 10


def trained(name, seed, out):
    row = ROWS[name]
    preset, *own = row.arguments
    every = load_config(preset, *own).run.env_steps // POINTS
    usual = [f"eval.every={every}", f"eval.episodes={EPISODES_A_POINT}", "run.threads=1"]
    cfg = load_config(preset, *usual, *own, seed=seed)
    check_is_same_run(cfg, run_dir := out / name / f"seed-{seed}")
    if "error" in (result := result_of(cfg, run_dir)):
        raise SystemExit(f"{name} diverged on seed {seed}: {result['error']}")
    points = curve([run_dir])
    return {
        "seed": seed,
        "score": round(evaluate_run(run_dir, row.episodes, None)["eval_return"], 1),
        "seconds": round(result["train_seconds"], 1),
        "steps": points.steps.tolist(),
        "returns": points.middle.round(1).tolist(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    arguments = parser.parse_args()
    if arguments.jobs < 1 or not set(arguments.rows) <= set(ROWS):
        parser.error(f"choose rows among {', '.join(ROWS)}, and 1 or more jobs")
    CURVES.mkdir(exist_ok=True)
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn"), end_with_parent) as pool:
        running = {
            name: [pool.submit(trained, name, FIRST_SEED + each, arguments.out) for each in range(ROWS[name].seeds)]
            for name in dict.fromkeys(arguments.rows or ROWS)
        }
        for name, futures in running.items():
            runs = [future.result() for future in futures]
            (CURVES / f"{name}.jsonl").write_text("".join(f"{json.dumps(run)}\n" for run in runs))
            print(f"{name}: {', '.join(str(run['score']) for run in runs)}", flush=True)


if __name__ == "__main__":
    main()
