"""The processes of an AsyncVectorEnv, Treadle's or a user's. None outlives the process that steps them."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import DEVNULL, Popen

from gymnasium.vector import AsyncVectorEnv
from gymnasium.vector.async_vector_env import AsyncState

from engine.envs import reaper
from engine.signals import blocked_in_children


class EnvProcesses:
    def __init__(self, vector: AsyncVectorEnv) -> None:
        self._vector = vector
        ids = [process.pid for process in vector.processes if process.pid]
        self._processes = list(reaper.running(ids))
        command = [sys.executable, "-P", reaper.__file__, *map(str, [os.getpid(), *ids])]
        with blocked_in_children():  # for good, so that it is still there if a signal to the whole group ends the run
            self._reaper = Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL)
        atexit.register(self._end)  # multiprocessing would send them SIGTERM, and might wait for ever

    @contextmanager
    def closing(self, unanswered: bool = False) -> Iterator[None]:
        """Around the environment's `close`, which would wait for an answer that may never come."""
        self._processes = reaper.families(self._processes)  # while their programs are still their children
        try:
            if unanswered or self._vector._state is not AsyncState.DEFAULT:
                self._kill()
            yield
        finally:
            self._end()

    def _end(self) -> None:
        atexit.unregister(self._end)
        self._kill()
        self._reaper.kill()
        self._reaper.wait()

    def _kill(self) -> None:
        reaper.kill(reaper.families(self._processes))
        for process in self._vector.processes:
            process.join()
        self._vector.closed = True
