"""A real Ray of two nodes, kept by a process of its own. It listens on loopback alone, and asks for a token."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil

from engine.distributed.ray_connection import PRIVATE_RAY
from tests.roles.parts import alive, wait_for

KEEPER = """
import json, os, sys
from pathlib import Path
import ray
from ray.cluster_utils import Cluster

def add(name, gpus):
    os.environ["NODE_NAME"] = name
    return cluster.add_node(
        num_gpus=int(gpus), include_dashboard=False, dashboard_agent_listen_port=0, plasma_directory=os.getcwd()
    )

def drivers_join(node):
    with ray.init(cluster.address):
        return ray.get_runtime_context().get_node_id() == node.node_id

# Both nodes have one address. Of such nodes, Ray 2.52 gives drivers the one whose random id comes first in a table.
while True:
    cluster = Cluster()
    head, other = add("head", sys.argv[1]), add("other", sys.argv[2])
    if drivers_join(head):
        break
    cluster.shutdown()
Path("partial").write_text(json.dumps([cluster.address, other.all_processes["raylet"][0].process.pid]))
Path("partial").rename("started")
sys.stdin.read()
"""


def kill(node):
    """The process and all that it started, as when a machine is switched off."""
    processes = [node, *node.children(recursive=True)] if alive([node]) else []
    for process in alive(processes):
        process.kill()
    wait_for(lambda: not alive(processes))


@contextmanager
def two_nodes(gpus=(0, 0)):
    """Gives the `address`, the `environment` that a driver needs, and the process of the `other` node.

    Its `gpus` are logical: Ray hands out their numbers, and never touches one.
    """
    with tempfile.TemporaryDirectory() as folder:  # a test's own is too long for Ray's sockets
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        environment, started = {**PRIVATE_RAY, **token, "RAY_TMPDIR": folder}, Path(folder, "started")
        command = [sys.executable, "-c", KEEPER, *map(str, gpus)]
        with psutil.Popen(command, env={**os.environ, **environment}, cwd=folder, stdin=subprocess.PIPE) as keeper:
            try:
                wait_for(lambda: started.exists() or keeper.poll() is not None, seconds=900)
                address, other = json.loads(started.read_text())
                yield SimpleNamespace(address=address, environment=environment, other=psutil.Process(other))
            finally:
                kill(keeper)
