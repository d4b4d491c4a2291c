"""Times CUDA graphs against eager torch on the same GPU, and whole runs against one CPU core.

It exits with 1 if a target is missed. On a device with no graphs, such as MPS, only the whole runs mean anything.
"""

import argparse
import sys
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch
from rich.table import Table
from runs import show, workload_file

import treadle
from engine import make_envs, task
from engine.devices import choose_device, has_graphs
from middleware import StepCollector
from middleware.learn.learners import postprocessed
from treadle.config.algorithms import policy_class

SEEDS = (0, 1, 2)
UPDATE_TARGET, STEPS_TARGET = 6, 5e6
TD3 = ("policy.model.hidden_sizes=[256, 256]", "policy.learn.batch_size=256", "env.id=Pendulum-v1")
UPDATES = {
    "SAC": (workload_file("sac-pendulum"),),
    "TD3": ("td3", *TD3),
    "PPO": (workload_file("ppo-batched"), "env.num_envs=1"),
}
BATCHED = (workload_file("ppo-batched"), "env.type=tensor", "env.num_envs=4096")
RUNS = {
    "ppo-batched, 4,096 tensor copies": BATCHED,
    "ppo-cartpole": (workload_file("ppo-cartpole"),),
    "sac-pendulum": (workload_file("sac-pendulum"),),
}
_WARM_ITERATIONS = 5  # by then each graph has been captured


def seconds_an_update(settings, device, compile, seed, updates=200):
    """As the trainer makes them: one at a time from replay, or an epoch's in turn, on rows that are on the device."""
    size = treadle.load_config(*settings).policy.learn.batch_size
    cfg = treadle.load_config(*settings, f"policy.collect.steps_per_env={size}", f"run.device={device}", seed=seed)
    batches = []
    with TemporaryDirectory() as folder, task.start(cfg, out=folder):
        envs = make_envs(cfg)
        policy = policy_class(cfg)(envs.observation_space, envs.action_space, cfg.policy, compile=compile)
        task.use(StepCollector(cfg, policy, envs)).use(lambda ctx: batches.append(postprocessed(ctx, policy)))
        task.run(max_step=1)
        batch = policy.on_device(batches[0])
        for count in (20, updates):  # the last of these is timed. Each ends by waiting for its stats
            start = perf_counter()
            if policy.trains_on == "replay":
                for _ in range(count):
                    policy.learn_on_batch(batch)
            else:
                policy.learn_in_turn([batch] * count)
    return (perf_counter() - start) / updates


def time_updates(device):
    table, met = Table("Update", "Eager", "Graph", "Ratio", "Target"), True
    for name, settings in UPDATES.items():
        times = [[seconds_an_update(settings, device, mode, seed) for mode in (False, True)] for seed in SEEDS]
        eager, graph = np.median(times, axis=0)
        met &= eager / graph >= UPDATE_TARGET
        table.add_row(
            name, f"{eager * 1e3:.2f} ms", f"{graph * 1e3:.3f} ms", f"{eager / graph:.1f}", str(UPDATE_TARGET)
        )
    show(table)
    return met


def one_run(settings, seed):
    """The seconds of training, the steps a second once it is under way, and the return."""
    rows = []
    with TemporaryDirectory() as folder:
        result = treadle.train(*settings, seed=seed, out=folder, progress=False, on_metrics=rows.append)
    first, last = rows[_WARM_ITERATIONS - 1], rows[-2]  # the very last comes after the evaluation
    rate = (last["env_step"] - first["env_step"]) / (last["seconds"] - first["seconds"])
    return result.train_seconds, rate, result.eval_return


def time_runs(device, names):
    table, met = Table("Workload", "Runs on", "Training", "Steps a second, under way", "Returns"), True
    ways = {device: [f"run.device={device}"], "one CPU core": ["run.device=cpu", "run.threads=1"]}
    for name in names:
        eager = {f"{device}, eagerly": [f"run.device={device}", "run.compile=false"]} if RUNS[name] is BATCHED else {}
        for way, own in {**ways, **eager}.items():
            seconds, rates, returns = zip(*(one_run([*RUNS[name], *own], seed) for seed in SEEDS), strict=True)
            scores = ", ".join(f"{each:.0f}" for each in returns)
            table.add_row(name, way, f"{median(seconds):.2f} s", f"{median(rates):,.0f}", scores)
            met &= RUNS[name] is not BATCHED or way != device or median(rates) >= STEPS_TARGET
    show(table)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--runs", type=int, default=len(RUNS), help="how many of the whole workloads to time")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    if device.type == "cpu":
        sys.exit("torch finds no GPU. Install a build of torch for yours.")
    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device}, torch {torch.__version__}")
    updates_met = has_graphs(device) and time_updates(str(device))
    runs_met = time_runs(str(device), list(RUNS)[: arguments.runs])
    if has_graphs(device) and not (updates_met and runs_met):
        sys.exit(f"A target was missed: {UPDATE_TARGET} times eager, or {STEPS_TARGET:,.0f} steps a second.")


if __name__ == "__main__":
    main()
