"""What one rollout costs its collector and the learner, and so how many collectors a learner might serve.

    python benchmarks/message_costs.py

Each workload runs with one collector in lockstep, so that the two never compete. Costs are processor time.
"""

from collections import Counter
from functools import partial
from tempfile import TemporaryDirectory
from time import process_time

from rich import box
from rich.table import Table
from runs import show, workload_file

import treadle
from engine import Role, stage, task
from treadle.training import use_recipe

WORKLOADS = ("impala-cartpole", "dqn-balanced")
WARM_UP, MEASURED = 300, 500  # rollouts


def charged(costs, name, function):
    def call(*args, **kwargs):
        start = process_time()
        try:
            return function(*args, **kwargs)
        finally:
            costs[name] += process_time() - start

    return call


@stage(roles=[Role.COLLECTOR])
def collector_clock(ctx):
    ctx.log("collector_clock", process_time())


def measure(workload):
    """Seconds for one rollout: in the collector, and in the learner for its weights, its receipt and everything."""
    cfg = treadle.load_config(workload_file(workload), "run.env_steps=1e9", "run.compile=true", "run.lockstep=true")
    costs, readings = Counter(), []

    @stage(roles=[Role.LEARNER])
    def read_clocks(ctx):
        readings.append({**costs, "collector": ctx.metrics["collector_clock"][0], "learner": process_time()})

    with task.start(cfg):
        task.use(collector_clock)
        use_recipe(cfg, progress=False)
        task.use(read_clocks)
        if task.has_role(Role.LEARNER):
            task.coordinator._command = charged(costs, "weights", task.coordinator._command)
            task.coordinator.gather = charged(costs, "exchange", task.coordinator.gather)
        task.run(max_step=WARM_UP + MEASURED + 1)
    return {name: (readings[-1][name] - readings[WARM_UP][name]) / MEASURED for name in readings[-1]}


def main():
    headings = ("collector µs", "learner: weights µs", "receiving µs", "training µs", "collectors (estimate)")
    table = Table("workload", *headings, "with no training", box=box.MARKDOWN)
    for workload in WORKLOADS:
        with TemporaryDirectory() as scratch:
            cost = treadle.run(partial(measure, workload), collectors=1, out=scratch)
        parts = (
            cost["collector"],
            cost["weights"],
            cost["exchange"] - cost["weights"],
            cost["learner"] - cost["exchange"],
        )
        served = [f"{cost['collector'] / cost[name]:.1f}" for name in ("learner", "exchange")]
        table.add_row(workload, *(f"{part * 1e6:,.0f}" for part in parts), *served)
    show(table)


if __name__ == "__main__":
    main()
