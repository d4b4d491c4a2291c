"""Choosing a torch device, and what it can do."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from engine.errors import ConfigError


def best_device() -> str:
    """CUDA, MPS or whichever other accelerator torch finds, and else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def choose_device(name: str) -> torch.device:
    """The device that a value of `run.device` stands for."""
    name = best_device() if name == "auto" else name
    try:
        device = torch.empty(0, device=name).device
        if has_graphs(device):
            torch.get_device_module(device).set_device(device)  # graphs are captured on the current one
        return device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].partition(". ")[0]
        raise ConfigError(f"run.device: cannot use '{name}' ({reason}). Use cpu, auto, or a GPU you have.") from None


def has_graphs(device: torch.device) -> bool:
    """Whether it queues its work as CUDA does, and can record that work as a graph."""
    return hasattr(getattr(torch, device.type, None), "CUDAGraph")


def widest_float(device: torch.device) -> torch.dtype:
    """float64, unless the device has none, as MPS does not."""
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


@contextmanager
def repeatable_convolutions() -> Iterator[None]:
    """Some of cuDNN's sum in an order that changes from call to call. Whoever has asked for its fastest keeps those."""
    cudnn = torch.backends.cudnn
    before, cudnn.deterministic = cudnn.deterministic, cudnn.deterministic or not cudnn.benchmark
    try:
        yield
    finally:
        cudnn.deterministic = before


def random_state(device: torch.device) -> Tensor:
    """The state of the generator behind plain draws there, such as `torch.rand`."""
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def set_random_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def seeded_draws(seed: int, device: torch.device) -> Iterator[None]:
    """Plain draws on the device follow from `seed` inside, and afterwards go on as if there had been none."""
    before = random_state(device)
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        module = torch.get_device_module(device)
        with module.device(device) if has_graphs(device) else nullcontext():  # CUDA seeds its current device
            module.manual_seed(seed)
    try:
        yield
    finally:
        set_random_state(before, device)
