"""The configs that come with Treadle, and those that installed packages add."""

from importlib.resources import files
from os import PathLike
from pathlib import Path

from engine.config.parts import Kind
from engine.errors import ConfigError

PRESETS = Kind("preset", "treadle.presets")


def presets() -> dict[str, Path]:
    """The built-in ones."""
    folder = Path(str(files("treadle.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def installed_preset(name: str) -> Path:
    """Its entry point names a path, or a YAML file in a package, as `package:file.yaml`."""
    entry = PRESETS.installed()[name]
    is_file = str(entry.attr).endswith((".yaml", ".yml"))
    found = str(files(entry.module) / entry.attr) if is_file else PRESETS.find(name, f"The preset {name}")
    if not (isinstance(found, str | PathLike) and Path(found).is_file()):
        raise ConfigError(
            f"The preset {name} is {entry.value}, which gives {found!r}. Have it give a YAML file's path."
        )
    return Path(found)


def summary(path: Path) -> str:
    """A preset's first line is a comment that says what it is."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
