"""The least time that each workload could take on its cores: its wide matrix products, at the best rate measured.

OMP_NUM_THREADS=1 python benchmarks/floor.py
"""

from functools import reduce
from timeit import repeat

import numpy as np
import torch
from runs import use_cores

from engine.compiler.native.program import Program
from engine.data.columns import Columns

# Updates, rows in a batch, and each wide layer's inputs, outputs and products in an update.
# A product is a forward pass, or the gradient of the layer's weights or of its inputs. With one or two epochs,
# acting and the value pass add as much as two or one of them.
WORK = {
    "ppo-cartpole": (7_820, 256, [(64, 64, 6)]),
    "dqn-cartpole": (24_704, 64, [(256, 256, 4)]),
    "her-bitflip": (4_875, 128, [(45, 256, 3), (256, 15, 4)]),
    "sac-pendulum": (5_900, 256, [(256, 256, 16)]),
    "ppo-halfcheetah": (3_200, 64, [(17, 64, 4), (64, 64, 6)]),
    "ppo-lstm": (800, 256, [(64, 256, 6)]),
    "ppo-pendulum-small": (2_336, 256, [(64, 64, 7)]),
    "sac-pendulum-small": (9_900, 100, [(64, 64, 16)]),
    "ppo-batched": (4_000, 1_024, [(64, 64, 8)]),
    # A convolution is a product from each patch, to its filters at every place.
    "ppo-pong": (48, 256, [(256, 32 * 20**2, 2), (512, 64 * 9**2, 3), (576, 64 * 7**2, 3), (3136, 512, 3)]),
}
CORES = {"ppo-pong": 2}  # the others have one


def best_rate():
    """Of NumPy's BLAS and of Treadle's own kernel, each on the size that suits it."""
    large, weight = np.ones((1024, 1024), np.float32), torch.eye(256)
    rows = Columns(x=np.ones((256, 256), np.float32))
    chain = Program(lambda given: {"y": reduce(torch.mm, [weight] * 50, given.x)}, rows)
    trials = [(2 * 1024**3, lambda: large @ large), (2 * 256**3 * 50, lambda: chain(rows))]
    return max(operations / min(repeat(run, number=1, repeat=100)) for operations, run in trials)


def seconds(rate):
    operations = {
        name: 2 * updates * rows * sum(inputs * outputs * products for inputs, outputs, products in layers)
        for name, (updates, rows, layers) in WORK.items()
    }
    return {name: count / (rate * CORES.get(name, 1)) for name, count in operations.items()}


def main():
    use_cores(1)
    print(f"{(rate := best_rate()) / 1e9:.0f} GFLOP/s")
    for name, least in seconds(rate).items():
        print(f"{name}: {least:.2f} s")


if __name__ == "__main__":
    main()
