"""Workers as Ray actors. They belong to this process, so Ray ends them when it ends."""

import logging
import os
import socket
import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants

from engine.config.schema import RunSettings
from engine.distributed.assignment import Assignment
from engine.distributed.local import import_path
from engine.distributed.ray_actor import WorkerActor
from engine.distributed.ray_gpus import reserve_gpu
from engine.distributed.transport import Packet, WorkerLink, WorkerLostError, thread_limits
from engine.distributed.uploads import EXCLUDED, folder_to_upload
from engine.environ import changed_environment
from engine.errors import ConfigError
from engine.notices import log
from engine.runner.placement import first_gpu, takes_gpus
from engine.runner.roles import Role

# A Ray of our own listens on loopback alone and reports nothing. Even so it would ask the clouds' metadata services
# which of them it is in; with a proxy that is no address, those requests fail before they connect.
PRIVATE_RAY = {
    ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "http_proxy": "none://",
    "no_proxy": "",
    "RAY_worker_niceness": "0",  # by default its workers starve on a busy machine
}


class Actor:
    """The lead's link to one actor. One `fetch` is always under way."""

    where = "on Ray"

    def __init__(self, handle: Any) -> None:
        self._handle, self._numbers = handle, count()
        self.arrived: deque[Packet] = deque()
        self.fetching = handle.fetch.remote()
        self.fetched = False

    def send(self, packet: Packet) -> None:
        self._handle.deliver.remote(next(self._numbers), packet)

    def receive(self, wait: bool) -> Packet | None:
        if not self.arrived and (wait or self.fetched):
            try:
                self.arrived.extend(packet.copy() for packet in ray.get(self.fetching))  # Ray's arrays are read-only
            except ray.exceptions.RayError as error:
                lines = [line.strip() for line in str(error).splitlines() if line.strip()]
                raise WorkerLostError(f"was lost: {lines[-1][:300]}") from None
            self.fetching, self.fetched = self._handle.fetch.remote(), False
        return self.arrived.popleft() if self.arrived else None

    def close(self, patience: float) -> None:
        try:
            with suppress(ray.exceptions.RayError):
                if patience:
                    ray.get(self._handle.join.remote(patience), timeout=patience)
        finally:
            ray.kill(self._handle)


class RayCluster:
    def __init__(self, run: RunSettings, script: Path | None) -> None:
        self._run, self._owns_connection = run, not ray.is_initialized()
        self._environment: dict[str, str | None] = {}
        self._uploaded: Path | None = None
        if not self._owns_connection and run.cluster != "auto":
            raise ConfigError("This process is connected to Ray already. To use that connection, set run.cluster=auto.")
        if self._owns_connection:
            self._connect(script)
        self.address = ray.util.get_node_ip_address()
        self._holders = reserve_gpu(first_gpu(run.device)) if takes_gpus(run) else []
        if takes_gpus(run) and (left := ray.cluster_resources().get("GPU", 0) - len(self._holders)) < run.learners - 1:
            self.close()
            raise ConfigError(
                f"run.learners={run.learners} needs a GPU for each learner, and beside the lead's Ray has {left:g}. "
                "Lower run.learners, or set run.device=cpu."
            )
        threads = run.threads or 1
        wanted, free = (run.processes - 1) * threads, ray.available_resources().get("CPU", 0)
        self._cpus = threads if wanted <= free else 0
        if not self._cpus:
            log.info(f"The roles could use {wanted} CPUs and Ray has {free:g} free, so they will share them.")

    def start(self, assignment: Assignment) -> WorkerLink:
        on_this_machine = self._run.cluster == "local"
        if self._uploaded and assignment.script:
            assignment = replace(assignment, script=assignment.script.relative_to(self._uploaded))
        needs_gpu = assignment.role is Role.LEARNER and takes_gpus(self._run)
        actor = ray.remote(WorkerActor).options(
            # The free CPUs may be on a node without a GPU, or may have gone with a lost node.
            num_cpus=0 if needs_gpu or assignment.router.restarts else self._cpus,
            num_gpus=int(needs_gpu),
            max_concurrency=4,
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": thread_limits(self._run.threads or 1)},
        )
        place = (import_path(), str(Path.cwd())) if on_this_machine else (None, None)
        return Actor(actor.remote(assignment, self._environment, *place))

    def wait(self, links: Sequence[Actor], timeout: float) -> list[WorkerLink]:
        fetches = [link.fetching for link in links]
        if timeout and not any(link.arrived for link in links):
            ray.wait(fetches, timeout=timeout)
        done = set(ray.wait(fetches, num_returns=len(fetches), timeout=0)[0])
        for link in links:
            link.fetched = link.fetching in done
        return [link for link in links if link.fetched or link.arrived]

    def close(self) -> None:
        while self._holders:
            ray.kill(self._holders.pop())
        if self._owns_connection:
            ray.shutdown()

    def _connect(self, script: Path | None) -> None:
        address = self._run.cluster
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="ray")
                if address == "local":
                    self._environment = {name: os.environ.get(name) for name in PRIVATE_RAY}
                    with changed_environment(PRIVATE_RAY), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
                        ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
                    return
                if address != "auto":
                    _knock(str(address))
                self._uploaded = folder_to_upload(script)
                upload = self._uploaded and {"working_dir": str(self._uploaded), "excludes": EXCLUDED}
                ray.init(address, runtime_env=upload, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            ray.shutdown()
            raise ConfigError(
                f"run.cluster: cannot use Ray at '{address}': {error}\n"
                "Give the HOST:PORT that `ray start --head` printed, on a machine of that cluster; or local."
            ) from None


def _knock(address: str) -> None:
    """Ray would go on trying a wrong address for many minutes."""
    place = urlsplit(f"//{address}")
    if "://" in address or place.port is None:
        raise ValueError("it should have the form HOST:PORT.")
    socket.create_connection((place.hostname, place.port), timeout=10).close()
