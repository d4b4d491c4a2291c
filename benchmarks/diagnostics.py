"""The share of training's processor time that the diagnostics take: python benchmarks/diagnostics.py [WORKLOAD ...]."""

import sys
from tempfile import TemporaryDirectory
from time import process_time
from unittest.mock import patch

from rich.table import Table
from runs import show, workload_file

import treadle
from engine import Context, Task
from engine.runner.pipeline import Pipeline
from middleware.monitor.diagnostics.stage import Diagnostics

WORKLOADS = ["ppo-cartpole", "ppo-pendulum-small", "ppo-lstm", "ppo-halfcheetah", "ppo-pong", "dqn-cartpole"]
WORKLOADS += ["her-bitflip", "sac-pendulum-small", "sac-pendulum"]
WORKLOADS += ["ppo-batched env.id=gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv"]
IN_TENSORS = ["ppo-cartpole", "ppo-batched", "ppo-pendulum-small", "sac-pendulum-small"]
WORKLOADS += [f"{name} env.type=tensor" for name in IN_TENSORS]
IDLE_CALLS = 100_000


def timing(owner, method, seconds):
    usual = getattr(owner, method)

    def timed(*arguments):
        start = process_time()
        usual(*arguments)
        seconds.append(process_time() - start)

    return patch.object(owner, method, timed)


def idle_seconds():
    """Of one call in which nothing is due. That is too short to time inside a run."""
    pipeline, ctx, start = Pipeline([Diagnostics({}, None)] * IDLE_CALLS), Context(), process_time()
    pipeline(ctx)
    return (process_time() - start) / IDLE_CALLS


def train(workload, *settings):
    name, *own = workload.split()
    with TemporaryDirectory() as folder:
        treadle.train(workload_file(name), "eval.episodes=1", *own, *settings, out=folder, progress=False)


def figures(name):
    train(name, "log.diagnostics=false", "run.env_steps=3000")  # so that compiling does not count as training
    measurements, reports, loops, iterations = [], [], [], []
    with (
        timing(Diagnostics, "measure", measurements),
        timing(Diagnostics, "report", reports),
        timing(Task, "_iterate", loops),
        patch.object(Diagnostics, "on_finish", noting(iterations)),
    ):
        train(name)
    spent = sum(measurements) + sum(reports) + iterations[0] * idle_seconds()
    return f"{loops[0]:.2f}", str(len(measurements)), f"{spent * 1e3:.0f}", f"{spent / loops[0]:.2%}"


def noting(iterations):
    usual = Diagnostics.on_finish

    def on_finish(self, ctx):
        iterations.append(ctx.total_step)
        usual(self, ctx)

    return on_finish


if __name__ == "__main__":
    table = Table("workload", "training, s", "measurements", "diagnostics, ms", "share")
    for workload in sys.argv[1:] or WORKLOADS:
        table.add_row(workload, *(row := figures(workload)))
        print(f"{workload}: {', '.join(row)}", file=sys.stderr)
    show(table)
