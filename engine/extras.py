"""Importing what only some users need."""

import importlib
import tomllib
from pathlib import Path
from types import ModuleType

from engine.errors import ConfigError
from engine.shell import quoted


def install_command(extra: str) -> str:
    extras = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return f"pip install {' '.join(map(quoted, extras[extra]))}"


def import_extra(module: str, needed_by: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f"{needed_by} needs {module} ({error}). Run: {install_command(extra)}") from None
