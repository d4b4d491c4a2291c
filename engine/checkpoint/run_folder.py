"""The folder that holds a run's config, logs and checkpoints."""

import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

from engine.config.documents import read_yaml, to_yaml
from engine.config.saved import differences
from engine.errors import ConfigError, TreadleError
from engine.files import write_whole
from engine.notices import log

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
_LOCK_FILE = ".lock"

Defer = Callable[[Callable[[], Any]], object]


def create_run_folder(out: Path | None, name: str, cfg: Mapping[str, Any] | None, defer: Defer) -> Path:
    """Make and lock `out`, or a new folder under `runs/`, and write the config. Never reuses a folder with files."""
    try:
        if out is None:
            out = new_folder(name)
        out.mkdir(parents=True, exist_ok=True)
        _refuse_used(out)
        lock_run_folder(out, defer)
        _refuse_used(out)  # another run may have come and gone meanwhile
        write_config(out, cfg)
    except OSError as error:
        raise ConfigError(f"Cannot make the run folder: {error}. Choose another folder.") from None
    return out.resolve()


def lock_run_folder(run_dir: Path, defer: Defer) -> None:
    """The system drops the lock when this process ends, in whatever way."""
    from filelock import FileLock, Timeout  # slow to load, and reading a config needs no lock

    lock = FileLock(run_dir / _LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ConfigError(f"Another run is using the folder {run_dir}. Stop it first, or choose another.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write in the run folder {run_dir}: {error}. Work on a copy of it.") from None
    defer(lock.release)


def write_config(run_dir: Path, cfg: Mapping[str, Any] | None) -> None:
    if cfg is not None:
        write_whole(run_dir / CONFIG_FILE, to_yaml(cfg).encode())


def locate(path: str | PathLike[str]) -> tuple[Path, Path | None]:
    """The run folder that `path` names or is in, and the checkpoint, if `path` is one."""
    path = Path(path)
    if path.is_dir() and path.resolve().parent.name == "checkpoints" and not (path / CONFIG_FILE).exists():
        return path.resolve().parents[1], path.resolve()
    if not ((path / CONFIG_FILE).is_file() or (path / "checkpoints").is_dir()):
        raise ConfigError(f"{path} is not a run folder: it has no {CONFIG_FILE}. Give the folder that train wrote.")
    return path, None


def saved_config(run_dir: Path) -> dict[str, Any]:
    """Its `config.yaml`. If that is cut short, the last checkpoint's copy, since defaults would fill the gap."""
    path, copy = config_file(run_dir), _config_in_checkpoint(run_dir)
    if copy and _is_cut_short(path, to_yaml(copy).encode()):
        lost = "all"
        with suppress(ConfigError):  # it may end inside a value
            lost = ", ".join(map(str, differences(copy, read_yaml(path))))
        log.warning(f"{path} is cut short, so the last checkpoint's copy is used. The settings that differ: {lost}.")
        return copy
    found = read_yaml(path)
    edits = list(differences(copy, found)) if copy else []
    if any(edit.is_missing for edit in edits):
        named = ", ".join(map(str, edits))
        log.warning(f"{path} lacks settings that its checkpoint has, so they get defaults. These differ: {named}.")
    return found


def _config_in_checkpoint(run_dir: Path) -> dict[str, Any] | None:
    from engine.checkpoint import (
        format,  # here, since they import torch
        store,
    )

    try:
        return format.load_config(store.latest(run_dir))
    except TreadleError:  # whoever needs the checkpoint says so
        return None


def _is_cut_short(path: Path, whole: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        text = file.read(len(whole)).rstrip(b"\0")  # which a power cut may leave in place of the end
        return whole.startswith(text) and len(text) < len(whole.rstrip())
    return False


def config_file(run_dir: Path) -> Path:
    if not (run_dir / CONFIG_FILE).is_file():
        raise ConfigError(
            f"{run_dir} has no {CONFIG_FILE}. If its run had a config, put that back: a checkpoint's state.json has a "
            "copy, as state.config."
        )
    return run_dir / CONFIG_FILE


def _refuse_used(folder: Path) -> None:
    names = {path.name for path in folder.iterdir()} - {_LOCK_FILE, f".{CONFIG_FILE}.partial"}
    if names:
        hint = ", or go on with its run by --resume" if CONFIG_FILE in names else ""
        raise ConfigError(f"The run folder {folder} already holds files. Choose a new or empty folder{hint}.")


def new_folder(name: str) -> Path:
    if sys.platform == "win32":
        name = re.sub(r'[<>:"|?*]', "-", name)
    parent, stem = Path("runs"), f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    parent.mkdir(exist_ok=True)
    for attempt in count(1):
        folder = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError
