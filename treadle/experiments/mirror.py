"""Keeping a copy of a run folder on a machine that does not share its disk."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from engine.files import move, write_whole
from treadle.experiments.trials import RESULT_FILE


class Changes(NamedTuple):
    written: Mapping[str, bytes]  # by path within the folder
    removed: frozenset[str] = frozenset()


class Watcher:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: dict[str, tuple[int, int]] = {}

    def changes(self) -> Changes:
        """Since the last call. Hidden files are locks, or are still being written."""
        paths = {path.relative_to(self._folder).as_posix(): path for path in self._folder.rglob("*") if path.is_file()}
        stats = {name: path.stat() for name, path in paths.items() if "/." not in f"/{name}"}
        before, self._seen = self._seen, {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
        written = {name: paths[name].read_bytes() for name, stamp in self._seen.items() if before.get(name) != stamp}
        return Changes(written, frozenset(before.keys() - self._seen.keys()))


def apply(changes: Changes, folder: Path) -> None:
    """In an order that leaves a run that can be resumed, wherever this is killed."""
    paths = {Path(name): payload for name, payload in changes.written.items() if name != RESULT_FILE}
    folder.mkdir(parents=True, exist_ok=True)
    for inner in sorted({path.parent for path in paths}):  # metrics and replay's blocks, before their checkpoint
        _write_files({path.name: payload for path, payload in paths.items() if path.parent == inner}, folder / inner)
    for name in sorted(changes.removed, reverse=True):
        (path := folder / name).unlink(missing_ok=True)
        if not any(path.parent.iterdir()):
            path.parent.rmdir()
    if RESULT_FILE in changes.written:
        write_whole(folder / RESULT_FILE, changes.written[RESULT_FILE])


def _write_files(files: Mapping[str, bytes], folder: Path) -> None:
    """A new folder, such as a checkpoint, appears in one step."""
    place = folder if folder.exists() else folder.with_name(f".{folder.name}.arriving")
    if place != folder:
        shutil.rmtree(place, ignore_errors=True)
        place.mkdir(parents=True)
    for name, payload in files.items():
        write_whole(place / name, payload)
    if place != folder:
        move(place, folder)
