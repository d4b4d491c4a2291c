"""`treadle new`: the files beside this one are what a project starts from."""

from importlib.resources import files
from pathlib import Path

from engine.errors import ConfigError
from treadle.outputs import save

_FILES = ("train.py", "config.yaml")


def write_project(folder: Path) -> list[Path]:
    paths = [folder / name for name in _FILES]
    for path in paths:
        if path.exists():
            raise ConfigError(f"{path} is there already. Choose another name.")
    for path in paths:
        save(path, (files(__name__) / path.name).read_bytes())
    return paths
