"""Independent random streams from one seed."""

import random
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_global_generators = threading.RLock()


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 31-bit seed that depends on `seed` and on what it is for."""
    words = [zlib.crc32(str(part).encode()) for part in purpose]
    return int(np.random.SeedSequence(seed, spawn_key=words).generate_state(1)[0] >> 1)


def seed_globals(seed: int) -> None:
    """Seed the process-wide generators, for users' code. Treadle's own draws use explicit ones."""
    with _global_generators:
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)


@contextmanager
def seeded_weights(seed: int, owner: str) -> Iterator[None]:
    """Modules built inside get weights that depend on `seed` and `owner` alone."""
    with _global_generators, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "weights", owner))
        yield
