"""The files that commands make for the user."""

from collections.abc import Sequence
from pathlib import Path

from engine.errors import ConfigError
from engine.files import write_whole

FIGURES, TABLES = (".png", ".svg", ".pdf"), (".md", ".csv", ".tex")


def check_format(out: Path | None, suffixes: Sequence[str]) -> None:
    if out is not None and out.suffix.lower() not in suffixes:
        raise ConfigError(
            f"--out should end in {' or '.join(filter(None, [', '.join(suffixes[:-1]), suffixes[-1]]))} (got {out})."
        )


def save(path: Path, payload: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, payload)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
