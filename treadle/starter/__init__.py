"""`treadle new`: the files beside this one are what a project starts from."""

from importlib.resources import files
from pathlib import Path

from engine.errors import ConfigError
from treadle.outputs import save

# The test is no module here, where `my_parts` cannot be imported.
_FILES = ("config.yaml", "my_parts.py", "test_my_parts.py.txt", "train.py")


def write_project(folder: Path) -> list[Path]:
    paths = [folder / name.removesuffix(".txt") for name in _FILES]
    for path in paths:
        if path.exists():
            raise ConfigError(f"{path} is there already. Choose another name.")
    for path, name in zip(paths, _FILES, strict=True):
        save(path, (files(__name__) / name).read_bytes())
    return paths
