"""Times Treadle and its peers on the same work, in turns. Run it on a quiet machine.

    python benchmarks/compare.py [WORKLOAD ...] [--repeats 3] [--peers FOLDER] [--chart FILE]

Stable-Baselines3 (SB3) runs in this environment. FOLDER holds one each for `sbx`, `rllib`, `di-engine`, `rltools` and
`rejax`, as `make benchmark` sets up. It exits with 1 if a ratio misses its target, or if the sides did different
amounts of work.
"""

import argparse
import json
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import floor
from chart import draw
from rich import box
from rich.table import Table
from runs import HERE, TREADLE, show, timed, use_cores, workload_file

from engine.distributed.ray_connection import PRIVATE_RAY
from treadle import load_config

# How many times as fast as each peer Treadle should be. After a slash comes the kind of environment, of `ENVIRONMENTS`.
TARGETS = {
    "ppo-cartpole": {"SB3": 10, "SBX": 5, "RLlib": 1},
    "dqn-cartpole": {"SB3": 4.5, "SBX": 1.5, "DI-engine": 1},
    "her-bitflip": {"SB3": 8},
    "sac-pendulum": {"SB3": 2.3, "SBX": 1.25},
    "ppo-halfcheetah": {"SB3": 1},
    "ppo-lstm": {"SB3": 12},
    "ppo-pong": {"SB3": 1.6},
    "ppo-pendulum-small": {"RLtools": 1},
    "sac-pendulum-small": {"RLtools": 1},
    "ppo-pendulum-small/tensor": {"RLtools": 1},
    "sac-pendulum-small/tensor": {"RLtools": 1.1},
    "ppo-cartpole/tensor": {"Rejax": 1.2},
    "ppo-batched/tensor": {"Rejax": 1.2},
    "ppo-batched/vector": {"Rejax": 0.81},
}
# Treadle's tensor environments meet the peers' compiled ones. Rejax has no other kind, so it also meets `vector`.
ENVIRONMENTS = {
    "": [],
    "tensor": ["env.type=tensor"],
    "vector": ["env.id=gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv"],
}
COMPILING = ("Treadle", "SBX", "RLtools", "Rejax")
SCRIPTS = {"RLlib": "rllib_ppo", "DI-engine": "di_engine_dqn", "RLtools": "rltools_pendulum", "Rejax": "rejax_ppo"}
# These take minutes, so they run once. They count work in their own way, so theirs is shown and not checked.
SLOW = ("RLlib", "DI-engine")


def command_for(side, workload, seed, peers):
    name, _, kind = workload.partition("/")
    config = workload_file(name), f"seed={seed}", *ENVIRONMENTS["tensor" if side == "Rejax" else kind]
    if side == "Treadle":
        return [*TREADLE, *config]
    if side == "SB3":
        return [sys.executable, HERE / "sb3.py", "stable_baselines3", *config]
    python = peers.absolute() / side.lower() / "bin" / "python"
    if side == "SBX":
        return [python, HERE / "sb3.py", "sbx", *config]
    return [python, HERE / f"{SCRIPTS[side]}.py", json.dumps(load_config(*config))]


def measure(workload, repeats, peers):
    """Each side's first run with empty caches, if it compiles, and then its runs with warm ones."""
    sides = ["Treadle", *(side for side in TARGETS[workload] if peers or side == "SB3")]
    use_cores(cores := floor.CORES.get(workload, 1))

    def run(side, seed):
        command = command_for(side, workload, seed, peers)
        return timed(f"{workload}, {side}, seed {seed}", command, scratch, cores, **PRIVATE_RAY)

    with TemporaryDirectory() as scratch:
        cold = {side: run(side, 0) for side in sides if side in COMPILING}
        alike = [side for side in sides if side not in SLOW]
        turns = [{side: run(side, seed) for side in alike} for seed in range(repeats)]
        others = {side: [run(side, 0)] for side in sides if side in SLOW}
    work = {(result["env_steps"], result["updates"]) for turn in turns for result in turn.values()}
    # A vector environment spends a step on each reset. Those are not counted, so it takes a few more turns.
    if len(work) > 1 and not workload.endswith("/vector"):
        sys.exit(f"The runs of {workload} differ in (steps, updates): {sorted(work)}")
    return cold, {side: [turn[side] for turn in turns] for side in alike} | others


def add_rows(table, floors, workload, cold, runs):
    """Returns each side's seconds of training."""
    train = {side: median(result["train_seconds"] for result in runs[side]) for side in runs}
    targets, name = TARGETS[workload], workload.partition("/")[0]
    for side, results in runs.items():
        table.add_row(
            "" if side in targets else workload,
            f"{side} {results[0].get('version', '')}",
            "{env_steps:,}, {updates:,}".format(**results[0]),
            f"{train[side]:.2f}",
            f"{train[side] / train['Treadle']:.2f} (target {targets[side]:g})" if side in targets else "",
            f"{train[side] / floors[name]:.1f}" if name in floors else "",
            f"{median(result['command_seconds'] for result in results):.1f}",
            f"{cold[side]['command_seconds']:.1f}" if side in cold else "",
            ", ".join(f"{result['eval_return']:.3g}" for result in results),
        )
    return train


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--repeats", type=int, default=3, help="seeds for each side; the median counts")
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="without it, SB3 is the only peer")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="where to draw the result")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or not set(arguments.workloads) <= set(TARGETS):
        parser.error(f"choose workloads among {', '.join(TARGETS)}, and 1 or more repeats")
    if find_spec("sb3_contrib") is None:
        sys.exit("Stable-Baselines3 or its sb3-contrib is missing. In the checkout, run: pip install '.[benchmark]'")
    headings = "workload", "", "steps, updates", "train s", "ratio", "floors", "command s", "cold command s", "returns"
    table = Table(*headings, box=box.MARKDOWN)
    use_cores(1)
    floors = floor.seconds(rate := floor.best_rate())
    table.caption = f"A floor is the workload's wide matrix products alone, at {rate / 1e9:.0f} GFLOP/s."
    seconds = {
        name: add_rows(table, floors, name, *measure(name, arguments.repeats, arguments.peers))
        for name in arguments.workloads or TARGETS
    }
    show(table)
    if arguments.chart:
        draw(seconds, floors, arguments.chart)
    missed = [
        f"{name} against {side}"
        for name, sides in seconds.items()
        for side in sides.keys() - {"Treadle"}
        if sides[side] / sides["Treadle"] < TARGETS[name][side]
    ]
    sys.exit(f"Below target: {', '.join(missed)}." if missed else 0)


if __name__ == "__main__":
    main()
