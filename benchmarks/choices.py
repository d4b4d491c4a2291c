"""Times what a user's choices cost, each against the same run without it. Run it on a quiet machine.

    python benchmarks/choices.py [WORD ...] [--repeats 40]

With words, it runs the choices whose names hold one. Two runs of one thing can differ by more than a target allows,
so each choice takes turns until its speed is clearly on one side of the target. It exits with 1 if one misses.
"""

import argparse
import sys
from statistics import median
from tempfile import TemporaryDirectory

from rich import box
from rich.table import Table
from runs import TREADLE, show, timed, use_cores, workload_file
from scipy.stats import quantile_test
from torch.utils.flop_counter import FlopCounterMode

import treadle

ALLOWANCE = 1.3  # a reward model may take this many times as long as its extra products explain
FEWEST_TURNS = 6  # fewer give a median no 95% interval


def shortened(workload, steps, *settings):
    return workload_file(workload), f"run.env_steps={steps}", "eval.episodes=1", *settings


def preset(name, steps):
    return name, f"run.env_steps={steps}", "run.compile=true", "eval.every=null", "eval.episodes=1"


DQN = shortened("dqn-cartpole", 12_000, "run.compile=auto")
SCREENS = "env.id=own_parts:Screens policy.model.type=own_parts:SmallConvolution policy.learn.batch_size=32"
PIXELS = (*preset("dqn", 4_000), *SCREENS.split(), "policy.learn.updates_per_step=1")
OWN_NETWORK = "policy.model.type=own_parts:q_network policy.model.hidden_sizes=null policy.dueling=true"
OPTIMIZERS = ["betas=[0.5,0.99]", "type=adamw", "type=radam", "type=rmsprop", "type=sgd"]
FEW_LARGE = shortened("ppo-batched", 1_024_000, "env.type=tensor", "policy.learn.batch_size=8192")
# The run without the choice, the choice, and the least speed that it should leave. None: by its extra products.
CHOICES = {
    **{
        f"{name} with {model}": (preset(name, steps), f"reward_model.type={model}", None)
        for name, steps in (("dqn", 20_000), ("sac-pendulum", 5_000))
        for model in ("rnd", "icm")
    },
    "an own network": (DQN, OWN_NETWORK, 0.9),
    **{f"optimizer.{each}": (DQN, f"policy.learn.optimizer.{each}", 0.95) for each in OPTIMIZERS},
    "auto, on 125 large updates": (FEW_LARGE, "run.compile=auto", 0.95),
    "compiling a small convolution": ((*PIXELS, "run.compile=false"), "run.compile=true", 4),
    "an own tensor environment": (
        shortened("ppo-pendulum-small", 299_008, "env.type=tensor"),
        "env.id=own_parts:Swing",
        0.8,
    ),
}


def products(settings):
    """The multiply-adds of the matrix products for each update, between two lengths of an eager run."""
    counts = []
    for steps in (1_200, 1_400):
        with TemporaryDirectory() as scratch, FlopCounterMode(display=False) as counter:
            eager = *settings, "run.compile=false", f"run.env_steps={steps}", "eval.max_episode_steps=1"
            counts.append((treadle.train(*eager, out=scratch, progress=False).updates, counter.get_total_flops() / 2))
    (few, least), (many, most) = counts
    return (most - least) / (many - few)


def measure(name, plain, chosen, target, scratch, most_turns):
    """The speed with the choice in each turn, and the 95% interval of their median. The sides go first in turn."""

    def turn(*sides):
        seconds = {side: timed(name, [*TREADLE, *side], scratch)["train_seconds"] for side in sides}
        return seconds[plain] / seconds[chosen]

    turn(plain, chosen)  # fills the cache
    speeds = []
    while True:
        speeds += turn(plain, chosen), turn(chosen, plain)
        low, high = quantile_test(speeds).confidence_interval(0.95)
        if len(speeds) >= most_turns or (len(speeds) >= FEWEST_TURNS and not low < target <= high):
            return speeds, low, high


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--repeats", type=int, default=40, help="the most turns for a choice; the median counts")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or not all(any(word in name for name in CHOICES) for word in arguments.words):
        parser.error(f"give 1 or more repeats, and words from these names: {'; '.join(CHOICES)}")
    use_cores(1)
    table = Table("choice", "turns", "speed", "interval", "target", "multiply-adds an update", box=box.MARKDOWN)
    missed = []
    with TemporaryDirectory() as scratch:
        for name, (plain, choice, target) in CHOICES.items():
            if arguments.words and not any(word in name for word in arguments.words):
                continue
            chosen, counted = (*plain, *choice.split()), ""
            if target is None:
                few, many = products(plain), products(chosen)
                target, counted = few / many / ALLOWANCE, f"{few / 1e6:.2f}M to {many / 1e6:.2f}M"
            speeds, low, high = measure(name, plain, chosen, target, scratch, arguments.repeats)
            figures = f"{median(speeds):.2f}", f"{low:.2f} to {high:.2f}", f"{target:.2f}"
            table.add_row(name, str(len(speeds)), *figures, counted)
            missed += [name] * (median(speeds) < target)
    show(table)
    sys.exit(f"Below target: {', '.join(missed)}." if missed else 0)


if __name__ == "__main__":
    main()
