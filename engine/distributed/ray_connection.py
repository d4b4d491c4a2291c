"""Joining a Ray cluster, or starting one on this machine."""

import logging
import os
import socket
import warnings
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants

from engine.distributed.uploads import EXCLUDED, folder_to_upload
from engine.environ import changed_environment
from engine.errors import ConfigError

# A Ray of our own listens on loopback alone and reports nothing. Even so it would ask the clouds' metadata services
# which of them it is in; with a proxy that is no address, those requests fail before they connect.
PRIVATE_RAY = {
    ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "http_proxy": "none://",
    "no_proxy": "",
    "RAY_worker_niceness": "0",  # by default its workers starve on a busy machine
}


class RayConnection:
    """`address` is `run.cluster`. Actors start in a copy of the folder `uploaded`, and should restore `environment`."""

    def __init__(self, address: str, script: Path | None = None) -> None:
        self.environment: dict[str, str | None] = {}
        self.uploaded: Path | None = None
        self._is_own = not ray.is_initialized()
        if not self._is_own and address != "auto":
            raise ConfigError("This process is connected to Ray already. To use that connection, set run.cluster=auto.")
        if self._is_own:
            self._connect(address, script)

    def close(self) -> None:
        if self._is_own:
            ray.shutdown()

    def _connect(self, address: str, script: Path | None) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="ray")
                if address == "local":
                    self.environment = {name: os.environ.get(name) for name in PRIVATE_RAY}
                    with changed_environment(PRIVATE_RAY), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
                        ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
                    return
                if address != "auto":
                    _knock(address)
                self.uploaded = folder_to_upload(script)
                upload = self.uploaded and {"working_dir": str(self.uploaded), "excludes": EXCLUDED}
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
