"""Times the start of each preset's run under `run.compile=auto`, with a warm cache, against eager torch.

    python benchmarks/auto_mode.py [PRESET ...]

The start is where compiling has had least time to pay. Presets that need a dataset are left out, and so are those for
which `auto` compiles nothing. It exits with 1 if `auto` is slower for any.
"""

import sys
from tempfile import TemporaryDirectory
from time import perf_counter

from rich import box
from rich.table import Table
from runs import show, use_cores

from engine import ConfigError, task
from treadle import load_config
from treadle.config.load import check_has_data
from treadle.config.presets import presets
from treadle.training import use_recipe

SECONDS = 2  # of eager training, from its first update


def run(preset, mode, steps=None):
    """The seconds and steps that it ran for; None if `auto` has nothing to compile."""
    cfg, began = (
        load_config(preset, f"run.compile={mode}", "run.collectors=0", "eval.every=null", "eval.episodes=1"),
        [],
    )
    check_has_data(cfg)

    def stop(ctx):
        if ctx.train_iter and not began:
            began.append(perf_counter())
        task.finish |= ctx.env_step >= steps if steps else bool(began) and perf_counter() - began[0] > SECONDS

    with TemporaryDirectory() as scratch, task.start(cfg, out=scratch) as running:
        policy = use_recipe(cfg, progress=False)
        members = policy.values() if hasattr(policy, "seats") else [policy]
        if mode == "auto" and not any(
            each.compile_plan.compiles or each.compile_plan.compiles_acting for each in members
        ):
            return None
        task.use(stop)
        task.run()
    return running.train_seconds, running.ctx.env_step


def main():
    use_cores(1)
    table, ratios = Table("preset", "steps", "eager s", "auto s", "ratio", box=box.MARKDOWN), []
    for preset in sys.argv[1:] or presets():
        try:
            if run(preset, "auto") is None:  # which also fills the cache
                continue
        except ConfigError as error:
            print(f"{preset} is left out: {error}", file=sys.stderr)
            continue
        eager, steps = run(preset, "false")
        auto, _ = run(preset, "auto", steps)
        ratios.append(eager / auto)
        table.add_row(preset, f"{steps:,}", f"{eager:.2f}", f"{auto:.2f}", f"{eager / auto:.2f}")
    show(table)
    sys.exit(0 if min(ratios) >= 1 else 1)


if __name__ == "__main__":
    main()
