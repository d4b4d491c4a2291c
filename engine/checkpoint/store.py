"""A run's `checkpoints/` folder: what is in it, and what may go."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from engine.checkpoint.format import BLOCKS_FOLDER, STATE_FILE, block_files, write
from engine.errors import TreadleError
from engine.files import move

FOLDER = "checkpoints"


def save(run_dir: Path, iteration: int, state: Mapping[str, Any]) -> Path:
    folder = run_dir / FOLDER / f"iteration-{iteration:010d}"
    if not folder.exists():
        write(folder, state)
    return folder


def save_best(run_dir: Path, state: Mapping[str, Any]) -> None:
    """A folder cannot replace another in one move, so each gets the next number."""
    earlier = listed(run_dir, "best")
    number = int(earlier[-1].name.partition("-")[2]) + 1 if earlier else 1
    write(run_dir / FOLDER / f"best-{number:010d}", state)
    for folder in earlier:
        _remove(folder)


def listed(run_dir: Path, kind: str = "iteration") -> list[Path]:
    """Oldest first."""
    return sorted((run_dir / FOLDER).glob(f"{kind}-{'[0-9]' * 10}"))


def latest(run_dir: Path) -> Path:
    if not (found := listed(run_dir)):
        raise TreadleError(f"{run_dir} holds no checkpoint. Give the folder of a run that finished or saved one.")
    return found[-1]


def best(run_dir: Path) -> Path:
    if not (found := listed(run_dir, "best")):
        raise TreadleError(f"{run_dir} holds no best checkpoint. A run saves one when it evaluates.")
    return found[-1]


def prune(run_dir: Path, keep: int | None) -> None:
    """Remove all but the last `keep` checkpoints, then the blocks that none needs and what a killed run left."""
    for folder in listed(run_dir)[:-keep] if keep else ():
        _remove(folder)
    checkpoints = run_dir / FOLDER
    for folder in [*checkpoints.glob(".*.partial"), *checkpoints.glob(".*.removed")]:
        shutil.rmtree(folder, ignore_errors=True)
    if (store := checkpoints / BLOCKS_FOLDER).is_dir() and not store.is_symlink():
        needed: set[Path] = set()
        for folder in checkpoints.glob("[!.]*/"):
            try:
                needed |= block_files(folder)
            except TreadleError as error:  # it is no checkpoint, or is damaged for good
                if isinstance(error.__cause__, OSError) and (folder / STATE_FILE).exists():
                    return  # or it may be readable again later
        for file in {*store.glob("*.safetensors"), *store.glob(".*.partial")} - needed:
            with suppress(PermissionError):  # as in `_remove`
                file.unlink()


def set_aside(run_dir: Path, folders: list[Path]) -> Path:
    """Rename these checkpoints, the latest first. Returns the start of their new paths."""
    checkpoints = run_dir / FOLDER
    checkpoints.mkdir(exist_ok=True)
    prefix = next(name for number in count(1) if not any(checkpoints.glob(f"{(name := f'set-aside-{number}-')}*")))
    for folder in sorted(folders, reverse=True):
        move(folder, folder.with_name(prefix + folder.name))
    return checkpoints / prefix


def _remove(folder: Path) -> None:
    """Renamed first, so that a kill leaves no half of it under a checkpoint's name."""
    removed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(removed, ignore_errors=True)
    with suppress(PermissionError):  # on Windows, while someone reads it; a later save tries again
        shutil.rmtree(folder.rename(removed), ignore_errors=True)
