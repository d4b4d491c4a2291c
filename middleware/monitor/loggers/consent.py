"""Which loggers this user has chosen for which run folder. That is kept outside the folder, which anyone can forge."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from engine.cache import cache_folder
from engine.config.documents import plain


def note_choice(run_dir: Path, loggers: object) -> None:
    with suppress(OSError):  # then a resume asks for --trust
        mark = _mark(run_dir, loggers)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def was_chosen(run_dir: Path, loggers: object) -> bool:
    """Whether this user has run the folder, where it now is, with just this `log.to`."""
    with suppress(OSError):
        return _mark(run_dir, loggers).lstat().st_uid == getattr(os, "getuid", int)()  # 0 on Windows
    return False


def _mark(run_dir: Path, loggers: object) -> Path:
    text = json.dumps([str(run_dir.resolve()), plain(loggers)], sort_keys=True, default=str)
    return cache_folder() / "loggers" / hashlib.sha256(text.encode()).hexdigest()
