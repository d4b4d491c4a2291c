"""Workers as Ray actors. They belong to this process, so Ray ends them when it ends."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import ray

from engine.config.schema import RunSettings
from engine.distributed.assignment import Assignment
from engine.distributed.local import import_path
from engine.distributed.ray_actor import WorkerActor
from engine.distributed.ray_connection import RayConnection
from engine.distributed.ray_gpus import reserve_gpu
from engine.distributed.transport import Packet, WorkerLink, WorkerLostError, thread_limits
from engine.errors import ConfigError
from engine.notices import log
from engine.runner.placement import first_gpu, takes_gpus
from engine.runner.roles import Role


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
        self._run, self._connection = run, RayConnection(str(run.cluster), script)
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
        if (uploaded := self._connection.uploaded) and assignment.script:
            assignment = replace(assignment, script=assignment.script.relative_to(uploaded))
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
        return Actor(actor.remote(assignment, self._connection.environment, *place))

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
        self._connection.close()
