"""Workers that are forked from a process with torch already imported, which saves each of them seconds.

They are real processes, and run the same program. Tests that use the command line start theirs in the usual way.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from multiprocessing import forkserver
from multiprocessing.connection import Connection

from engine.environ import changed_environment
from tests.roles.parts import ROOT

CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")


def start_server():
    CONTEXT.set_forkserver_preload(["tests.roles.preloaded"])
    with changed_environment({"PYTHONPATH": str(ROOT)}):  # the server ignores this process's sys.path
        forkserver.ensure_running()


class ForkedProcess:
    """As much of `subprocess.Popen` as a worker's launch uses."""

    def __init__(self, command, env, stdin, pass_fds, process_group):
        _, _, program, import_path, *_ = command
        carriers = [Connection(os.dup(descriptor)) for descriptor in pass_fds]
        self._process = CONTEXT.Process(target=_run, args=(program, import_path, env, carriers))
        self._process.start()
        for carrier in carriers:
            carrier.close()
        self.pid, self.returncode = self._process.pid, None

    def poll(self):
        self.returncode = self._process.exitcode
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("worker", timeout)


def _run(program, import_path, env, carriers):
    os.setpgid(0, 0)
    os.environ.update(env)
    sys.argv = [program, import_path, *(str(carrier.fileno()) for carrier in carriers)]
    runpy.run_path(program, run_name="__main__")
