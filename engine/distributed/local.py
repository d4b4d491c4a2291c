"""Workers as child processes of this one."""

import json
import os
import pickle
import select
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, Popen, TimeoutExpired
from time import monotonic

import numpy as np
import psutil

from engine.distributed.assignment import Assignment
from engine.distributed.shared_memory import Memory, SharedMemoryLink, new_memory
from engine.distributed.transport import Packet, WorkerLink, WorkerLostError, thread_limits
from engine.errors import ConfigError
from engine.signals import blocked_in_children

_CHILD_PROGRAM = Path(__file__).with_name("child.py")
_SECONDS_BETWEEN_CHECKS = 0.5
_SECONDS_TO_CLEAN_UP = 1.0


class Child(SharedMemoryLink):
    """A worker in a process group of its own: Ctrl-C does not reach it, and its own children end with it."""

    def __init__(self, assignment: Assignment, shared_memory: int) -> None:
        pickled = np.frombuffer(pickle.dumps(assignment), np.uint8)
        (down_out, down_in), (up_out, up_in), (lifeline, self._lifeline) = os.pipe(), os.pipe(), os.pipe()
        down, up = new_memory(), new_memory()
        super().__init__(up_out, up, down_in, down)
        descriptors = [lifeline, shared_memory, down_out, down, up_in, up]
        with blocked_in_children():
            self.process = Popen(
                [sys.executable, "-P", str(_CHILD_PROGRAM), json.dumps(import_path()), *map(str, descriptors)],
                env={**os.environ, **thread_limits(assignment.run.threads or 1)},
                stdin=DEVNULL,
                pass_fds=descriptors,
                process_group=0,
            )
        for descriptor in (lifeline, down_out, up_in):
            os.close(descriptor)
        self.where = f"process {self.process.pid}"
        self.send(Packet.of("assignment", pickled))

    def receive(self, wait: bool) -> Packet | None:
        ended = self.process.returncode is not None  # its pipe stays open if a fork of it lives on
        with suppress(WorkerLostError):
            packet = super().receive(wait)
            if packet is not None or not ended:
                return packet
        with suppress(TimeoutExpired):
            self.process.wait(1)
        code = self.process.returncode or 0
        raise WorkerLostError(f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}")

    def close(self, patience: float) -> None:
        try:
            self.process.wait(patience)
        except TimeoutExpired:
            with suppress(psutil.Error):
                _kill_all_but_tracker(psutil.Process(self.process.pid))
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            os.close(self._lifeline)
            self.release()
            self.process.wait()


class LocalCluster:
    address = "127.0.0.1"

    def __init__(self) -> None:
        if sys.platform == "win32":
            raise ConfigError(
                "Roles on one machine need Linux or macOS. Use WSL, or train in one process, with run.collectors=0, "
                "run.evaluators=0 and run.learners=1."
            )
        self.shared_memory = Memory(new_memory())
        self._checked = monotonic()

    def start(self, assignment: Assignment) -> WorkerLink:
        return Child(assignment, self.shared_memory.descriptor)

    def wait(self, links: Sequence[Child], timeout: float) -> list[WorkerLink]:
        arrivals = select.poll()
        for link in links:
            arrivals.register(link, select.POLLIN)
        ready = dict(arrivals.poll(timeout * 1000))
        if monotonic() - self._checked > _SECONDS_BETWEEN_CHECKS:
            self._checked = monotonic()
            for link in links:
                link.process.poll()
        return [link for link in links if link.fileno() in ready or link.process.returncode is not None]

    def close(self) -> None:
        self.shared_memory.close()


def _kill_all_but_tracker(worker: psutil.Process) -> None:
    """Multiprocessing's tracker then removes their named semaphores, which would otherwise stay until a reboot."""
    family = worker.children(recursive=True)
    trackers = [each for each in family if "multiprocessing.resource_tracker" in _command(each)]
    for process in [*family, worker]:
        if process not in trackers:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    psutil.wait_procs(trackers, _SECONDS_TO_CLEAN_UP)


def _command(process: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):  # as for one that has ended, and has not been waited for
        return " ".join(process.cmdline())
    return ""


def import_path() -> list[str]:
    """With this as its `sys.path`, a process of this machine imports what this one would."""
    return [str(Path(entry).absolute()) for entry in sys.path]
