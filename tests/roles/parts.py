"""What the tests of roles share. Workers import this too, so it must not need pytest."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil

import treadle
from engine import task

TREADLE = str(Path(sys.executable).with_name("treadle"))
ROOT = Path(__file__).parents[2]
QUICK = ("run.compile=false", "eval.every=null", "eval.episodes=2")


class Faulty(gym.Wrapper):
    """CartPole that fails on its third step, in the first `lives` lives of the processes that `victims` names."""

    def __init__(self, fault=None, victims=("collector-1",), lives=1, step=3):
        super().__init__(gym.make("CartPole-v1"))
        (role, *_), router = sorted(task.roles) or [None], task.router
        doomed = router.node_id and f"{role}-{router.index}" in victims and router.restarts < lives
        self.fault, self.steps_left = fault if doomed else None, step
        if self.fault == "build":
            raise RuntimeError("no licence for the simulator")

    def step(self, action):
        self.steps_left -= 1
        if self.fault and self.steps_left == 0:
            FAULTS[self.fault]()
        return super().step(action)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def explode():
    raise RuntimeError("the simulator exploded")


def hang():
    """In native code that holds the interpreter, where no thread of Python's could end the process."""
    sum(range(10**15))


def die_mid_message():
    """Have the next result's arrays be only partly in shared memory when the process dies."""
    link, send = task.coordinator._link, task.coordinator._link.send

    class Fatal:
        dtype, shape, nbytes = np.dtype(np.float32), (4,), 16

        def __array__(self, *args, **kwargs):
            die()

    def send_part(packet):
        if packet.channel == "result":
            packet.arrays[list(packet.arrays)[len(packet.arrays) // 2]] = Fatal()
        send(packet)

    link.send = send_part


FAULTS = {"kill": die, "raise": explode, "hang": hang, "mid-message": die_mid_message}


def train(preset, *assignments, **overrides):
    return treadle.train(preset, *QUICK, *assignments, progress=False, **overrides)


def rows_of(run_dir):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def shared_memory(pid="self"):
    """Treadle's shared memory that a process holds open or mapped."""
    held = Path(f"/proc/{pid}/maps").read_text().splitlines()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            held.append(str(descriptor.readlink()))
    return [line for line in held if "memfd:treadle" in line or "/treadle-memory-" in line]


def alive(processes):
    living = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def wait_for(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(pause)


@contextmanager
def command(*arguments, **environment):
    """The command line, once it has trained a little. Its `family` is every process of the run, itself first."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    with Path("stderr").open("w") as stderr:
        lead = subprocess.Popen([TREADLE, *arguments, "--out", "run"], stderr=stderr, env=environment, process_group=0)
    lead.family = [psutil.Process(lead.pid)]
    try:
        metrics = Path("run/metrics.jsonl")
        wait_for(lambda: lead.poll() is not None or (metrics.exists() and "roles/" in metrics.read_text()))
        assert lead.poll() is None, Path("stderr").read_text()
        lead.family += lead.family[0].children(recursive=True)
        yield lead
    finally:
        for process in alive(lead.family):
            process.kill()
        lead.wait()
