"""Counting what crosses between the host and a device, a real one or the stand-in."""

from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.devices.stand_in import COPIES, INDEXING, needs_values, tensors_in


@dataclass
class Crossings:
    uploads: int = 0
    waits: int = 0  # downloads, and operations that need the device's values on the host
    bytes_up: int = 0
    bytes_down: int = 0


class Traffic(TorchDispatchMode):
    """Counts into `crossings` while it is entered."""

    def __init__(self):
        super().__init__()
        self.crossings = Crossings()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation in COPIES:
            source, destination = args[1 if operation is torch.ops.aten.copy_.default else 0], result
            if source.is_cpu and not destination.is_cpu:
                self._up(destination)
            elif destination.is_cpu and not source.is_cpu:
                self._wait(destination.nbytes)
        elif operation is torch.ops.aten.lift_fresh.default and not result.is_cpu:  # torch.tensor(..., device=...)
            self._up(result)
        elif not all(each.is_cpu for each in tensors_in(args)):
            for index in tensors_in(args[1]) if operation in INDEXING else ():
                if index.is_cpu:
                    self._up(index)
            if needs_values(operation, args):
                self._wait(0)
        return result

    def _up(self, tensor):
        self.crossings.uploads += 1
        self.crossings.bytes_up += tensor.nbytes

    def _wait(self, size):
        self.crossings.waits += 1
        self.crossings.bytes_down += size


def crossings_of(function):
    with Traffic() as traffic:
        function()
    return traffic.crossings


class PerIteration:
    """A stage to put first. It counts each iteration's crossings, in the stages that come after it."""

    def __init__(self):
        self.iterations = []

    def __call__(self, ctx):
        with Traffic() as traffic:
            yield
        self.iterations.append(traffic.crossings)
