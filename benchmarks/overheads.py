"""Measures what must stay small or flat: the runner, the command line, and replay's time and memory.

    python benchmarks/overheads.py

It exits with 1 if a figure is over its limit.
"""

import subprocess
import sys
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import psutil
from atari import pong
from rich import box
from rich.table import Table
from runs import show, use_cores, workload_file

from engine import ReplayBuffer, Task, make_envs, task
from engine.data.columns import Columns
from middleware import HerRewardModel
from treadle import load_config
from treadle.training import use_recipe


def seconds(function, *arguments):
    start = perf_counter()
    function(*arguments)
    return perf_counter() - start


def runner_microseconds(stages=10, iterations=50_000):
    with Task().start() as idle:
        for _ in range(stages):
            idle.use(lambda ctx: None)
        return seconds(idle.run, iterations) / stages / iterations * 1e6


def command_seconds(*arguments):
    run = partial(subprocess.run, [sys.executable, "-m", "treadle", *arguments], capture_output=True)
    return median(seconds(run) for _ in range(5))


def goal_rows(steps):
    obs = Columns(dict.fromkeys(["observation", "achieved_goal", "desired_goal"], np.zeros((steps, 15), np.int8)))
    ends, zeros = np.arange(steps) % 16 == 15, np.zeros(steps, np.float32)
    flags = {"terminated": zeros > 0, "truncated": ends}
    return Columns(obs=obs, next_obs=obs, action=np.zeros(steps, np.int64), reward=zeros, discount=zeros, **flags)


def replay_growth(kind):
    """The time of a push of 16 rows and a draw of 128 with a million rows stored, over that with 100,000."""
    cfg, rng, fresh = load_config(workload_file("her-bitflip")), np.random.default_rng(0), goal_rows(16)
    her, buffers = HerRewardModel(cfg, make_envs(cfg)), [ReplayBuffer(size) for size in (100_000, 1_000_000)]
    for buffer_ in buffers:
        if kind == "prioritised":
            buffer_.prioritize(0.6)
        while len(buffer_) < buffer_.size:
            buffer_.push(goal_rows(20_000))

    def rounds(buffer_):
        for _ in range(500):
            buffer_.push(fresh)
            batch = buffer_.gather(slots := buffer_.draw(128, rng))
            if kind == "prioritised":
                buffer_.update_priorities(batch.row_id, rng.random(128))
            elif kind == "HER":
                her.relabel(batch, her.choose_goals(buffer_, slots, rng))

    return median(seconds(rounds, buffers[1]) / seconds(rounds, buffers[0]) for _ in range(7))


def frames_per_transition(size=4_000):
    envs, buffer_, rng = make_envs(load_config("dqn"), env=pong), ReplayBuffer(size), np.random.default_rng(0)
    obs = envs.reset()
    for _ in range(2 * size):
        step = envs.step(rng.integers(6, size=1))
        flags = {"terminated": step.terminated, "truncated": step.truncated}
        buffer_.push({"obs": obs, "next_obs": step.next_obs, "reward": step.reward, **flags})
        obs = step.obs
    return buffer_.nbytes / size / (84 * 84)


def memory_growth():
    """The process's memory after ten times `dqn-cartpole`'s usual length, over that when its replay is full."""
    usual, sizes = load_config("dqn-cartpole"), []
    cfg = load_config("dqn-cartpole", f"run.env_steps={10 * usual.run.env_steps}", "policy.learn.updates_per_step=0.1")

    def measure(ctx):
        if ctx.env_step >= cfg.replay.size and ctx.total_step % 50 == 0:
            sizes.append(psutil.Process().memory_info().rss)

    with TemporaryDirectory() as scratch, task.start(cfg, out=scratch):
        use_recipe(cfg, progress=False)
        task.use(measure)
        task.run()
    return sizes[-1] / sizes[0]


FIGURES = {
    "runner, µs a stage": (runner_microseconds, 2),
    "treadle --help, s": (partial(command_seconds, "--help"), 0.5),
    "treadle list, s": (partial(command_seconds, "list"), 0.5),
    "a config error, s": (partial(command_seconds, "train", "ppo", "policy.gamam=1"), 0.5),
    **{
        f"{kind} replay, 1M rows against 100k": (partial(replay_growth, kind), 1.5)
        for kind in ("uniform", "prioritised", "HER")
    },
    "Pong's replay, frames a transition": (frames_per_transition, 1.15),
    "memory, after ten times the usual run": (memory_growth, 1.05),
}


def main():
    use_cores(1)
    table, met = Table("what", "measured", "limit", box=box.MARKDOWN), True
    for name, (measure, limit) in FIGURES.items():
        figure = measure()
        table.add_row(name, f"{figure:.2f}", f"{limit:g}")
        met &= figure <= limit
    show(table)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
