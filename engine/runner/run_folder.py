"""The folder that holds a run's config, logs and checkpoints."""

from collections.abc import Mapping
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from engine.config.documents import to_yaml
from engine.errors import ConfigError

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"


def create_run_folder(out: Path | None, name: str, cfg: Mapping[str, Any] | None) -> Path:
    """Make `out`, or a new folder under `runs/`, and write the config there. Never reuses a folder with files."""
    try:
        if out is None:
            out = _claim(Path("runs"), f"{name}-{datetime.now():%Y%m%d-%H%M%S}")
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise ConfigError(f"The run folder {out} already holds files. Choose a new or empty folder.")
        if cfg is not None:
            with (out / CONFIG_FILE).open("x", encoding="utf-8") as file:  # of two runs at once, one fails here
                file.write(to_yaml(cfg))
    except OSError as error:
        raise ConfigError(f"Cannot make the run folder: {error}. Choose another folder.") from None
    return out.resolve()


def _claim(parent: Path, stem: str) -> Path:
    parent.mkdir(exist_ok=True)
    for attempt in count(1):
        folder = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError
