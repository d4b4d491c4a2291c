"""Sums and broadcasts between learners, through torch.distributed: gloo on CPUs, NCCL on GPUs."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from engine.config.schema import RunSettings
from engine.distributed.activity import Meter
from engine.environ import changed_environment
from engine.errors import ConfigError, WorkerError


class LearnerGroup:
    """`size` is 1 until the learners have met, and again once the task has ended."""

    def __init__(self, rank: int, run: RunSettings, meter: Meter, explain_loss: Callable[[], None]) -> None:
        self.rank, self.size = rank, 1
        self._run, self._meter, self._explain_loss = run, meter, explain_loss
        self._timeout = timedelta(seconds=run.timeout)
        self._store: Any = None

    def listen(self, host: str) -> tuple[str, int]:
        """In the lead: open the place where the learners meet, and return its address."""
        if dist.is_initialized():
            raise ConfigError("run.learners needs torch.distributed to itself, but this process already uses it.")
        listener = socket.create_server((host, 0))  # the store's own would listen on every interface
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, host: str, port: int, device: str) -> None:
        store = self._store or dist.TCPStore(host, port, timeout=self._timeout)
        backend = "nccl" if device.startswith("cuda") else "gloo"
        if backend == "nccl":
            torch.cuda.set_device(device)
        stay_local = host == "127.0.0.1" and "GLOO_SOCKET_IFNAME" not in os.environ
        with changed_environment({"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)} if stay_local else {}):
            self._call(
                dist.init_process_group,
                backend,
                store=store,
                rank=self.rank,
                world_size=self._run.learners,
                timeout=self._timeout,
            )
        self.size = self._run.learners

    def add_up(self, tensor: Tensor) -> None:
        """Replace each learner's tensor with the sum of all of them."""
        self._call(dist.all_reduce, tensor)

    def copy_from_lead(self, tensor: Tensor) -> None:
        self._call(dist.broadcast, tensor, 0)

    def close(self) -> None:
        if self.size > 1:
            self.size = 1
            with suppress(RuntimeError):
                dist.destroy_process_group()
        self._store = None

    def _call(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """gloo raises on a timeout. NCCL does so only under TORCH_NCCL_BLOCKING_WAIT, and else aborts the process."""
        try:
            with self._meter.waiting():
                collective(*args, **kwargs)
        except RuntimeError as error:
            self._explain_loss()
            raise WorkerError(
                f"The learners lost touch, or one took over {self._run.timeout:g} s (run.timeout). Every learner must "
                f"make the same updates. torch.distributed said: {error}"
            ) from None
