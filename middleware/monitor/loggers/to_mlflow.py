"""The logger `mlflow`."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from engine.extras import import_extra
from engine.notices import log
from middleware.monitor.loggers.naming import remote_name

_SECONDS_BETWEEN_SENDS = 5.0  # one takes as long as thousands of compiled steps
_LONGEST_VALUE = 5_000  # characters, of a tag or a parameter


class MlflowLogger:
    """What is left at None follows MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME."""

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        self._mlflow = import_extra("mlflow", "log.to=mlflow", "mlflow")
        self._uri, self._name, self._tags = tracking_uri, name, tags
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "treadle"
        self._id: str | None = None
        self._unsent: list[object] = []
        self._sent_at = time.monotonic()

    def start(self, cfg: Mapping[str, object], run_dir: Path) -> None:
        # A client of its own leaves alone any run that the user's script has open.
        client = self._client = self._mlflow.MlflowClient(self._uri)
        if (known := self._earlier_parameters()) is None:
            run = client.create_run(self._experiment_id(), tags=self._tags, run_name=self._name or remote_name(run_dir))
            self._id, known = run.info.run_id, {}
        else:
            client.update_run(self._id, status="RUNNING")
        settings, entities = dict(_flat(cfg)), self._mlflow.entities
        new = [entities.Param(key, value) for key, value in settings.items() if key not in known]
        changed = [  # a parameter can be set only once
            entities.RunTag(f"resumed.{key}", value)
            for key, value in settings.items()
            if known.get(key, value) != value
        ]
        client.log_batch(self._id, params=new, tags=changed)

    def log(self, row: dict[str, float]) -> None:
        metric, now, step = self._mlflow.entities.Metric, time.time_ns() // 10**6, int(row["env_step"])
        self._unsent += [metric(_as_key(name), value, now, step) for name, value in row.items()]
        if time.monotonic() - self._sent_at >= _SECONDS_BETWEEN_SENDS:
            self._send()

    def close(self, finished: bool) -> None:
        try:
            self._send()
        finally:
            self._client.set_terminated(self._id, "FINISHED" if finished else "KILLED")

    def state_dict(self) -> dict[str, str | None]:
        return {"id": self._id}

    def load_state_dict(self, state: Mapping[str, str | None]) -> None:
        self._id = state["id"]

    def _send(self) -> None:
        self._client.log_batch(self._id, metrics=self._unsent)
        self._unsent, self._sent_at = [], time.monotonic()

    def _earlier_parameters(self) -> Mapping[str, str] | None:
        """Of the run to go on with, if there is one."""
        if self._id is None:
            return None
        try:
            run = self._client.get_run(self._id)
            if run.info.lifecycle_stage == "active":
                return run.data.params
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        log.warning(f"MLflow at {self._client.tracking_uri} does not have the run {self._id}, so a new one begins.")
        return None

    def _experiment_id(self) -> str:
        if self._client.get_experiment_by_name(self._experiment) is None:
            try:
                return self._client.create_experiment(self._experiment)
            except self._mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another job of a sweep came first
                    raise
        return self._client.get_experiment_by_name(self._experiment).experiment_id


def _flat(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """By dotted key."""
    if isinstance(value, Mapping) and value:
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}" if key else name)
    else:
        yield _as_key(key), (value if isinstance(value, str) else json.dumps(value, default=str))[:_LONGEST_VALUE]


def _as_key(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)
