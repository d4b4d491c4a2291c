"""Independent random streams from one seed."""

import random
import threading
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from engine.precision import float32_by_default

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
    with _global_generators, torch.random.fork_rng(devices=[]), float32_by_default():
        torch.default_generator.manual_seed(derive_seed(seed, "weights", owner))
        yield


@contextmanager
def global_generators_put_back() -> Iterator[None]:
    """Whatever is seeded or drawn inside, the process-wide generators afterwards go on from where they were."""
    generators = Generators()
    before = generators.state_dict()
    try:
        yield
    finally:
        generators.load_state_dict(before)


class Generators:
    """The generators that a process has handed out, and the process-wide ones."""

    def __init__(self) -> None:
        self.sealed = False  # once stages run, they may ask without end, so new generators are only counted
        self._counts: Counter[str] = Counter()
        self._given: dict[str, np.random.Generator] = {}

    def new(self, seed: int, where: str, purpose: str) -> np.random.Generator:
        self._counts[purpose] += 1
        generator = np.random.default_rng(derive_seed(seed, where, purpose, self._counts[purpose]))
        if not self.sealed:
            self._given[f"{purpose}#{self._counts[purpose]}"] = generator
        return generator

    def state_dict(self) -> dict[str, Any]:
        version, words, gauss = random.getstate()
        return {
            "counts": dict(self._counts),
            "given": {name: generator.bit_generator.state for name, generator in self._given.items()},
            "python": (version, np.array(words), gauss),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            "cuda": None,
            **{kind: module.get_rng_state() for kind, module in _accelerators_in_use().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._counts = Counter(state["counts"])
        for name in self._given.keys() & state["given"].keys():
            self._given[name].bit_generator.state = state["given"][name]
        version, words, gauss = state["python"]
        with _global_generators:
            random.setstate((version, tuple(words.tolist()), gauss))
            np.random.set_state(state["numpy"])
            torch.set_rng_state(state["torch"])
            for kind, module in _accelerators_in_use().items():
                if state.get(kind) is not None:
                    module.set_rng_state(state[kind])


def _accelerators_in_use() -> dict[str, Any]:
    """Torch's module for the accelerator, by its name. Not one that has yet to start, which this would make it do."""
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return {}
    module = torch.get_device_module(accelerator)
    return {accelerator.type: module} if getattr(module, "is_initialized", module.is_available)() else {}
